"""Measurements of a cell's whole training step, and the slow work that can go before them."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from rnngpu.backends.base import PlanError
from rnngpu.bench.calls import Figures
from rnngpu.bench.cell_contest import CellContest, cell_contest_for
from rnngpu.bench.contest import Results
from rnngpu.bench.passes import recorded
from rnngpu.bench.survey import load_kernels
from rnngpu.bench.target import Target
from rnngpu.bench.timing import interleaved
from rnngpu.bench.workloads import Workload

BUDGET_SECONDS = 0.05  # for each contender's repeats
LOOP_REPEATS = 3


def prepare(workload: Workload, target: Target, plans: list[tuple[str, int]]) -> Figures:
    """Leaves the row warm in this process. What fails here fails again when it is timed."""
    contest = cell_contest_for(workload, target.torch_device)
    contest.verify(contest.loop)
    with target.forced(), suppress(PlanError, ArithmeticError):
        contest.ours()
        contest.our_graph()  # before a recording, which may keep autograd's nodes alive
        eligible = recorded(workload, target).eligible
        for name, rank in plans if target is not Target.CPU else ():
            load_kernels(eligible[name][rank], target)
    return {}


def ours(workload: Workload, target: Target) -> Figures:
    contest = cell_contest_for(workload, target.torch_device)
    with target.forced():
        return _timed(contest, "ours", contest.ours)


def our_graph(workload: Workload, target: Target) -> Figures:
    contest = cell_contest_for(workload, target.torch_device)
    with target.forced():
        return _timed(contest, "ours_graph", contest.our_graph)


def loop(workload: Workload, target: Target) -> Figures:
    """`prepare` has warmed and checked it."""
    contest = cell_contest_for(workload, target.torch_device)
    samples = [contest.clock.whole_seconds(contest.loop) for _ in range(LOOP_REPEATS)]
    return {"loop_ms": statistics.median(samples) * 1e3}


def compile_step(workload: Workload, target: Target) -> Figures:
    contest = cell_contest_for(workload, target.torch_device)
    contest.verify(contest.compiled_graph)
    return {}


def compiled_graph(workload: Workload, target: Target) -> Figures:
    contest = cell_contest_for(workload, target.torch_device)
    return _timed(contest, "compiled_graph", contest.compiled_graph)


def _timed(contest: CellContest, name: str, call: Callable[[], Results]) -> Figures:
    contest.verify(call)
    timing = interleaved({name: partial(contest.clock.whole_seconds, call)}, BUDGET_SECONDS)[name]
    return {f"{name}_ms": timing.seconds * 1e3, f"{name}_spread": timing.spread}
