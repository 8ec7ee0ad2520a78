"""Gathers the figures of each row. Every measurement is a task of its own, and fails alone."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from rnngpu.bench.survey import Record, compile_plan, list_plans, remember_winners
from rnngpu.bench.target import Target
from rnngpu.bench.workers import Failure, Task, run_tasks, usable_cores
from rnngpu.bench.workloads import Workload

SECONDS = 60.0  # for one task


class Suite:
    """`rows` fills as the tasks end. `on_figures` is called with each row that has changed."""

    _times_exchanges = True

    def __init__(
        self,
        workloads: Sequence[Workload],
        target: Target,
        every_plan: bool,
        on_figures: Callable[[Record], None],
    ) -> None:
        self.target, self.on_figures = target, on_figures
        self.rows: dict[Workload, Record] = {}
        for workload in workloads:
            plans = list_plans(workload, target)
            self.rows[workload] = {
                "name": workload.name,
                "shape": str(workload),
                "tokens": workload.tokens,
                "steps": workload.steps * workload.layers,
                "plans": [_rounded(plan) for plan in plans if every_plan or plan["rank"] == 0],
            }

    def compile_tasks(self) -> Iterator[Task]:
        """These may share the GPU with other work."""
        if self.target is Target.CPU:
            return
        for workload, row in self.rows.items():
            for plan in row["plans"]:
                for bare in self._forms(plan):
                    arguments = (workload, self.target, plan["pass"], plan["rank"], bare)
                    done = partial(self._note_plan, row, plan, bare)
                    yield Task(compile_plan, arguments, done, SECONDS * self.target.patience)

    def time_rows(self, deadline: float = math.inf) -> None:
        """Needs the device to itself."""
        run_tasks((task for own in self.rows for task in self._row_tasks(own)), 1, deadline)

    def time_first_calls(self, deadline: float = math.inf) -> None:
        """Several processes run side by side, which can only lengthen the times."""
        if self.target is Target.CPU:
            return
        with tempfile.TemporaryDirectory() as scratch:
            for key in ("first_call_s", "cached_first_call_s"):
                tasks = [
                    self._task(workload, key, "calls.first_call", f"{scratch}/{index}", key)
                    for index, (workload, row) in enumerate(self.rows.items())
                    if "ours_ms" in row and "first_call_s" not in row.get("failures", ())
                ]
                fresh = [task._replace(fresh=True) for task in tasks]
                run_tasks(fresh, max(usable_cores() // 2, 1), deadline)

    def tune(self) -> int:
        """Remembers the fastest right plan of each pass, and counts them."""
        winners = [
            (workload, winner)
            for workload, row in self.rows.items()
            for name in ("forward", "backward")
            if (winner := fastest_plan(row, name))
        ]
        remember_winners(winners, self.target)
        return len(winners)

    def _row_tasks(self, workload: Workload) -> Iterator[Task]:
        """Drawn one at a time, so each sees the figures of those before it."""
        row, peer = self.rows[workload], self.target.peer
        task = partial(self._task, workload)
        yield task("eager", "calls.eager", ("ours", peer))
        if "ours_ms" not in row:
            yield task(peer, "calls.eager", (peer,))
        else:
            yield task("memory", "calls.memory")
        if "ours_ms" in row and self.target is not Target.CPU:
            yield task("host", "calls.host")
            yield task("graphs", "calls.graphs", ("ours", peer))
            if "graphs" in row.get("failures", ()):
                for name in ("ours", peer):
                    yield task(f"{name}_graph", "calls.graphs", (name,))
        if self.target is Target.TRITON:
            yield task("stepwise", "calls.stepwise")
        yield from self._pass_tasks(workload)

    def _pass_tasks(self, workload: Workload) -> Iterator[Task]:
        row, task = self.rows[workload], partial(self._task, workload)
        yield task("products", "passes.time_products")
        if "products" not in row:
            return
        for plan in row["plans"]:
            for bare in self._forms(plan):
                if "failure" not in plan and not (bare and "bare_failure" in plan):
                    function = "passes.time_exchange" if bare else "passes.time_plan"
                    timing = task("plan", function, plan["pass"], plan["rank"])
                    yield timing._replace(done=partial(self._note_plan, row, plan, bare))

    def _forms(self, plan: Record) -> tuple[bool, ...]:
        """Whether each form to time is the bare one, which only a persistent plan has."""
        return (False, True) if self._times_exchanges and "memory_us" in plan else (False,)

    def _task(self, workload: Workload, label: str, function: str, *arguments: Any) -> Task:
        done = partial(self._note, self.rows[workload], label)
        seconds = SECONDS * self.target.patience
        return Task(_measure, (function, workload, self.target, *arguments), done, seconds)

    def _note(self, row: Record, label: str, result: Record | Failure) -> None:
        if isinstance(result, Failure):
            row.setdefault("failures", {})[label] = result.reason
        else:
            row.update(_rounded(result))
        row["plans"] = row.pop("plans")  # the long list stays last
        self.on_figures(row)

    def _note_plan(self, row: Record, plan: Record, bare: bool, result: Record | Failure) -> None:
        if isinstance(result, Failure):
            plan["bare_failure" if bare else "failure"] = result.reason
        else:
            if "bare_us" in result:
                floor = max(result["bare_us"] + plan["arithmetic_us"], plan["memory_us"])
                result = {**result, "floor_us": floor}
            plan.update(_rounded(result))
        self.on_figures(row)


def fastest_plan(row: Record, name: str) -> Record | None:
    timed = [p for p in row["plans"] if p["pass"] == name and "us" in p and "failure" not in p]
    return min(timed, key=lambda plan: plan["us"] - plan.get("saves_us", 0), default=None)


def failures_of(row: Record) -> Iterator[str]:
    for label, reason in row.get("failures", {}).items():
        yield f"{row['name']}, {label}: {reason}"
    for plan in row["plans"]:
        for key in ("failure", "bare_failure"):
            if key in plan:
                bare = "bare " * (key == "bare_failure")
                yield f"{row['name']}, {plan['pass']}, {bare}`{plan['plan']}`: {plan[key]}"


def _measure(function: str, *arguments: Any) -> Any:
    """Measurements go by name, so that only the workers import torch."""
    module, name = function.split(".")
    return getattr(import_module(f"rnngpu.bench.{module}"), name)(*arguments)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
