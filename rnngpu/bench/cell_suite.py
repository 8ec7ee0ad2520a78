"""Gathers the figures of the cells' rows: prepared side by side, and then timed one by one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence

from rnngpu.bench.cell_workloads import exchanges, plain_rows
from rnngpu.bench.suite import Suite
from rnngpu.bench.survey import Record
from rnngpu.bench.target import Target
from rnngpu.bench.workers import Failure, Task, run_tasks, usable_cores
from rnngpu.bench.workloads import Workload, problems_of

PREPARING_SECONDS = 90.0


class CellSuite(Suite):
    """The plain rows must come first."""

    _times_exchanges = False  # which would double the compiling

    def __init__(
        self,
        workloads: Sequence[Workload],
        target: Target,
        every_plan: bool,
        on_figures: Callable[[Record], None],
    ) -> None:
        super().__init__(workloads, target, every_plan, on_figures)
        for workload, row in self.rows.items():
            problems = problems_of(workload, target.backend).items()
            row["exchanges"] = {name: exchanges(problem.program) for name, problem in problems}
            row["plain"] = plain_rows(workload)

    def run(self, deadline: float = math.inf) -> None:
        run_tasks(self._preparing_tasks(), usable_cores(), deadline)

    def _preparing_tasks(self) -> Iterator[Task]:
        """The longest go first, and the rows last, when their kernels are in the disk cache."""
        seconds = PREPARING_SECONDS * self.target.patience
        for workload, row in self.rows.items():
            if row["plain"] and self.target is not Target.CPU:
                task = self._task(workload, "compile", "cell_calls.compile_step")
                yield task._replace(seconds=seconds, then=self._compiled_tasks(workload))
        yield from self.compile_tasks()
        for workload, row in self.rows.items():
            plans = [(plan["pass"], plan["rank"]) for plan in row["plans"]]
            task = self._task(workload, "prepare", "cell_calls.prepare", plans)
            yield task._replace(seconds=seconds, then=self._row_tasks(workload))

    def _compiled_tasks(self, workload: Workload) -> Iterator[Task]:
        if "compile" not in self.rows[workload].get("failures", ()):
            yield self._task(workload, "compiled_graph", "cell_calls.compiled_graph")

    def _row_tasks(self, workload: Workload) -> Iterator[Task]:
        row = self.rows[workload]
        if row["plain"]:
            yield self._task(workload, "loop", "cell_calls.loop")
        yield self._task(workload, "eager", "cell_calls.ours")
        if "ours_ms" in row and self.target is not Target.CPU:
            yield self._task(workload, "graph", "cell_calls.our_graph")
        yield from self._pass_tasks(workload)

    def _note(self, row: Record, label: str, result: Record | Failure) -> None:
        if not isinstance(result, Failure):
            result = result | self._over_plain(row | result)
        super()._note(row, label, result)

    def _over_plain(self, row: Record) -> Record:
        """The time of an exchange of this cell, over that of the plain one."""
        plain = [own for own in self.rows.values() if own["name"] in row["plain"]]

        def each(own: Record, key: str) -> float:
            return float(own[key] / sum(own["exchanges"].values()))

        return {
            name: each(row, key) / statistics.mean(each(own, key) for own in plain)
            for name, key in (("over_plain", "ours_ms"), ("graph_over_plain", "ours_graph_ms"))
            if plain and all(key in own for own in (row, *plain))
        }
