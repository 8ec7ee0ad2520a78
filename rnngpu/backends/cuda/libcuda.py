"""The few calls of CUDA's driver API that CuPy does not wrap, and what its statuses mean."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL, POINTER, Structure, byref, c_char_p, c_int, c_uint, c_void_p

from rnngpu.backends.base import DeviceError, OutOfMemory, PlanError

NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
STREAM_CAPTURE_MODE_RELAXED = 2
ERROR_OUT_OF_MEMORY = 2
ERROR_INVALID_CLUSTER_SIZE = 912

# After one of these the context is lost. The runtime API numbers them alike.
FATAL_STATUSES = frozenset({214, 220, 226, 700, 702, 709, 710, *range(714, 720), 721, 999})


class LaunchConfig(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


PROTOTYPES = {
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuOccupancyMaxActiveClusters": (POINTER(c_int), c_void_p, POINTER(LaunchConfig)),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
}


def failure(status: int | None, message: str) -> DeviceError | OutOfMemory | PlanError:
    if status in FATAL_STATUSES:
        return DeviceError(f"the GPU has faulted, and this process cannot use it again: {message}")
    return OutOfMemory(message) if status == ERROR_OUT_OF_MEMORY else PlanError(message)


class Libcuda:
    def __init__(self) -> None:
        self._library = CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        for name, parameters in PROTOTYPES.items():
            getattr(self._library, name).argtypes = parameters

    def primary_context(self, gpu: int) -> int:
        """The context that torch and CuPy use too. It is never released."""
        device, context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(device), gpu)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        return context.value or 0

    def resident_clusters(self, function: int, size: int, threads: int, shared_bytes: int) -> int:
        """For a kernel that declares its clusters' size."""
        count, config = c_int(), LaunchConfig((size, 1, 1), (threads, 1, 1), shared_bytes)
        status = self._library.cuOccupancyMaxActiveClusters(byref(count), function, byref(config))
        if status == ERROR_INVALID_CLUSTER_SIZE:
            return 0
        self._check("cuOccupancyMaxActiveClusters", status)
        return count.value

    @contextmanager
    def capture_relaxed(self) -> Iterator[None]:
        """Lets this thread allocate without spoiling a graph that is being captured."""
        mode = c_int(STREAM_CAPTURE_MODE_RELAXED)
        try:
            self._call("cuThreadExchangeStreamCaptureMode", byref(mode))
            yield
        finally:
            if mode.value != STREAM_CAPTURE_MODE_RELAXED:  # wherever Ctrl-C has struck
                self._call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, getattr(self._library, name)(*arguments))

    def _check(self, name: str, status: int) -> None:
        if status:
            text = c_char_p()
            self._library.cuGetErrorName(status, byref(text))
            raise failure(status, f"{name} gave {text.value.decode() if text.value else status}")
