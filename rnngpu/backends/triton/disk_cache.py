"""Triton trusts the files in its cache, and stops if it cannot write there."""

from __future__ import annotations

import tempfile
import threading
import warnings
from collections.abc import Callable
from typing import TypeVar

import triton

Result = TypeVar("Result")

_moving = threading.Lock()  # the cache's place is one setting for all threads


def despite_the_cache(build: Callable[[], Result]) -> Result:
    """If the cache may be what stopped `build`, builds again in an empty one."""
    try:
        return build()
    except Exception as error:
        if not _may_be_the_caches(error):
            raise
        reason = type(error).__name__
    cache = triton.knobs.cache
    with _moving, tempfile.TemporaryDirectory() as folder, cache.scope():
        usual, cache.dir = cache.dir, folder
        result = build()
    warnings.warn(
        f"rnngpu compiled without Triton's cache, which is damaged or cannot be written "
        f"({reason}); delete {usual}, or set TRITON_CACHE_DIR to another folder",
        RuntimeWarning,
        stacklevel=1,
    )
    return result


def _may_be_the_caches(error: Exception) -> bool:
    """A file that cannot be opened, parsed or imported, or a binary that the driver refuses."""
    unreadable = isinstance(error, OSError | ValueError | KeyError | ImportError)
    return unreadable or str(error).startswith("Triton Error")
