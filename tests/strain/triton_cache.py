"""Loads one kernel through Triton's real compiler and cache, after each kind of harm."""

import os
import sys
import warnings
from pathlib import Path

from rnngpu.backends.triton import gpu
from rnngpu.backends.triton.discovery import backend_for
from rnngpu.checks.parity import forced_route
from tests.triton.launching import CASE, PosingKit, pose_as_an_h100


def main():
    sys.setdlopenflags(os.RTLD_LAZY)
    pose_as_an_h100()
    backend, cache = backend_for(PosingKit()), Path(os.environ["TRITON_CACHE_DIR"])
    spec = forced_route(CASE, "resident", backend).forward.kernels[0]

    def load(title):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            gpu.GpuRuntime(backend.device).load(spec)
        print(f"{title}: {sum('TRITON_CACHE_DIR' in str(own.message) for own in caught)}")

    cache.touch()
    load("unwritable")
    cache.unlink()
    load("empty")
    for suffix in ("json", "cubin"):
        (path,) = cache.glob(f"*/[!_]*.{suffix}")
        whole = path.read_bytes()
        path.write_bytes(b"?" * len(whole))
        load(f"damaged {suffix}")
        path.write_bytes(whole)
    load("sound")


if __name__ == "__main__":
    main()
