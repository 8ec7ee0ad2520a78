"""The graphs in which the plans that launch for each step replay their steps."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from functools import lru_cache
from itertools import count
from typing import Generic, TypeVar

from rnngpu.backends.base import DeviceError, OutOfMemory, PlanError

CACHED_GRAPHS = 128
RETRIES = 2  # of a recording that failed, each in a later call

Graph = TypeVar("Graph")


class _Spoiled(Exception):
    """Keeps a failed recording out of the cache, since its cause may pass."""


class Recordings(Generic[Graph]):
    """Decorates a function of a plan and more, which gives the call that records their graph."""

    def __init__(self, prepare: Callable[..., Callable[[], Graph]]) -> None:
        self._prepare = prepare
        self._failures = lru_cache(CACHED_GRAPHS)(lambda *key: count())
        self.graphs = lru_cache(CACHED_GRAPHS)(self._record)

    def __call__(self, *key: Hashable) -> Graph | None:
        """None if the steps must be launched one by one."""
        try:
            return self.graphs(*key)
        except _Spoiled:
            return None

    def _record(self, plan: Hashable, *more: Hashable) -> Graph | None:
        record = self._prepare(plan, *more)
        try:
            return record()
        except (PlanError, DeviceError, OutOfMemory) as error:
            # Another thread can spoil a recording, by synchronising the whole device during it.
            # If the device itself has failed, the next launch says so.
            message = f"rnngpu will launch `{plan}` step by step, since no graph was recorded"
            warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=3)
            if next(self._failures(plan, *more)) < RETRIES:
                raise _Spoiled from error
            return None
