"""Caches that are damaged, cannot be written, or have several writers."""

import errno
import multiprocessing
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

import rnngpu
from rnngpu.backends.cuda import tuning
from rnngpu.backends.cuda.cupy_driver import IN_MEMORY, open_driver
from tests.cuda.fake_gpu import GPU
from tests.cuda.test_cupy_driver import Work
from tests.cuda.test_tuning import problems
from tests.emulator import H100
from tests.hardware import HAS_GPU, needs_emulator
from tests.triton.test_launch import CAN_BUILD, headers


@needs_emulator
@pytest.mark.parametrize("setting", [None, "0"])
@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_kernel_that_cannot_be_cached_still_runs(gpu, monkeypatch, number, setting):
    def compile_and_save(*arguments, compile_only=gpu.cupy.RawKernel):
        if os.environ.get(IN_MEMORY) != "1":
            raise OSError(number, os.strerror(number))
        return compile_only(*arguments)

    gpu.cupy.RawKernel = compile_and_save
    monkeypatch.delenv(IN_MEMORY, raising=False)
    if setting:
        monkeypatch.setenv(IN_MEMORY, setting)
    with pytest.warns(RuntimeWarning, match=f"{os.strerror(number)}.*CUPY_CACHE_DIR"):
        assert Work(open_driver(GPU)).run() == [2] * 4
    assert os.environ.get(IN_MEMORY) == setting


def test_cupy_mends_a_damaged_file_and_needs_no_folder_when_told_so(tmp_path, monkeypatch):
    """What the driver relies on, in the installed CuPy with its real compiler."""
    compiler, loaded = pytest.importorskip("cupy.cuda.compiler"), []
    module = SimpleNamespace(load=loaded.append, _set_mapping=lambda mapping: None)
    folder = tmp_path / "cache"
    monkeypatch.delenv(IN_MEMORY, raising=False)
    options = "-arch=sm_90", "cubin"  # which CuPy would ask a GPU for
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", lambda arch=None: options)
    monkeypatch.setattr(compiler, "function", SimpleNamespace(Module=lambda: module))
    monkeypatch.setattr(compiler, "_kernel_cache_backend", compiler._DiskKernelCacheBackend(folder))

    def load():
        compiler._compile_module_with_cache('extern "C" __global__ void f() {}', arch="90")
        return loaded.pop()

    load()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-100], whole[:-100] + b"?" * 100):
        path.write_bytes(damaged)
        assert load() != damaged[40:]
        assert len(path.read_bytes()) == len(whole)
    path.unlink()
    folder.rmdir()
    with pytest.raises(OSError):
        load()
    monkeypatch.setenv(IN_MEMORY, "1")
    assert load().startswith(b"\x7fELF")


def test_a_cupy_that_cannot_make_its_folder_says_what_to_set_each_time(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "file").touch()
    program = """if True:
        from rnngpu.machine import cuda_refusal
        print(cuda_refusal(), cuda_refusal(), sep="\\n")
    """
    printed = subprocess.check_output(
        [sys.executable, "-c", program],
        cwd=Path(rnngpu.__file__).parents[1],
        env=os.environ | {"CUPY_CACHE_DIR": str(tmp_path / "file" / "cache")},
        text=True,
    )
    assert printed.count("set CUPY_CACHE_DIR") == 2, printed


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_that_tune_at_once_keep_one_anothers_winners(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (problem, _), context = problems(), multiprocessing.get_context("fork")
    start = context.Barrier(4)

    def tune(first):
        start.wait()
        for batch in range(first, first + 25):
            tuning.remember("a plan", problem._replace(batch=batch), H100)

    workers = [context.Process(target=tune, args=(first,)) for first in range(0, 100, 25)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(tuning._read_winners()) == 100


@pytest.mark.exhaustive
@pytest.mark.triton
@pytest.mark.skipif(HAS_GPU or not find_spec("triton") or not CAN_BUILD, reason="fakes the driver")
def test_triton_compiles_whatever_has_happened_to_its_cache(tmp_path):
    root = Path(rnngpu.__file__).parents[1]
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers('nvidia')}"]
    source = root / "tests" / "triton" / "fake_libcuda.c"
    subprocess.run(["gcc", *options, source, "-o", tmp_path / "libcuda.so.1"], check=True)
    settings = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), str(tmp_path))
    settings |= {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "tests.strain.triton_cache"]
    printed = subprocess.check_output(command, cwd=root, env=os.environ | settings, text=True)
    warned = dict(line.split(": ") for line in printed.splitlines())
    assert [title for title, count in warned.items() if count == "0"] == ["empty", "sound"]
    assert len(warned) == 5
