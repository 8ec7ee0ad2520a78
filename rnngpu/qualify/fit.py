"""Fits the prices in `persistent/cycles.py` to an H100's sweeps and reports. It needs no GPU.

python -m rnngpu.qualify.fit FILE.csv REPORT.json ...
"""

from __future__ import annotations

import csv
import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnngpu.backends.base import Unsupported
from rnngpu.backends.cuda.device import H100
from rnngpu.backends.cuda.persistent.cost import Step, start_microseconds
from rnngpu.backends.cuda.persistent.cycles import CYCLES
from rnngpu.backends.cuda.persistent.geometry import Tiling
from rnngpu.backends.cuda.persistent.plan import PersistentPlan
from rnngpu.backends.cuda.persistent.planner import SCOPES, runnable_plans
from rnngpu.bench.listing import ANY_GPU
from rnngpu.bench.workloads import WORKLOADS, problems_of
from rnngpu.qualify.sweep import Layer, every_plan

ITERATIONS = 30
LEVEL_WEIGHT = 0.5  # a wrong level for a whole problem matters less than a wrong order within it
ANCHOR_WEIGHT = 0.05  # holds a price that the sweep says little about where it is

Prices = Mapping[str, float]


class Sample(NamedTuple):
    step: Step
    microseconds: float


def read_sweep(path: Path) -> list[list[Sample]]:
    """For each layer and batch, the timed tilings that the planner can still lay out."""
    problems: dict[Any, list[Sample]] = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            own: dict[str, Any] = {k: int(v) if v.isdecimal() else v for k, v in row.items()}
            layer = Layer(*(own[name] for name in Layer._fields))
            if plan := _plans(layer).get(Tiling(*(own[name] for name in Tiling._fields))):
                sample = Sample(plan.step(own["batch"]), float(own["us"]))
                problems[layer, own["batch"]].append(sample)
    return list(problems.values())


def read_report(path: Path) -> list[list[Sample]]:
    """Likewise for each pass of a qualification's workloads."""
    problems = []
    for row in json.loads(path.read_bytes())["bench"]:
        workload = WORKLOADS[row["name"]]
        for name, problem in problems_of(workload, ANY_GPU).items():
            times = {own["plan"]: own.get("us") for own in row["plans"] if own["pass"] == name}
            found = (runnable_plans(problem._replace(batch=0), H100, scope) for scope in SCOPES)
            plans = [plan for own in found if not isinstance(own, Unsupported) for plan in own]
            plans += [plan.with_plain_barrier() for plan in plans if plan.name == "cluster"]
            problems.append(
                [
                    Sample(plan.step(workload.batch), whole - _start(plan) / workload.steps)
                    for plan in plans
                    if (whole := times.get(str(plan)))
                ]
            )
    return [samples for samples in problems if samples]


def _start(plan: PersistentPlan) -> float:
    return start_microseconds(plan.problem, plan.geometry, H100)


def regrets(problems: list[list[Sample]], prices: Prices) -> list[float]:
    """For each problem, the time of the plan that these prices choose over that of the fastest."""
    return [
        min(own, key=lambda sample: sample.step.microseconds(prices)).microseconds
        / min(sample.microseconds for sample in own)
        for own in problems
    ]


def fitted(problems: list[list[Sample]]) -> dict[str, float]:
    """Gauss and Newton's method on the prices' logarithms, with less weight on outliers."""
    start = logarithms = np.log(list(CYCLES.values()))

    def errors(logarithms: Any) -> Any:
        prices = dict(zip(CYCLES, np.exp(logarithms).tolist(), strict=True))
        ratios = [
            np.log([s.step.microseconds(prices) / s.microseconds for s in p]) for p in problems
        ]
        return np.concatenate([own - (1 - LEVEL_WEIGHT) * own.mean() for own in ratios])

    for _ in range(ITERATIONS):
        now, identity = errors(logarithms), np.eye(len(start))
        slopes = np.stack([(errors(logarithms + 1e-4 * own) - now) / 1e-4 for own in identity], 1)
        weights = (1 + (now / 0.1) ** 2) ** -0.25
        matrix = np.concatenate([slopes * weights[:, None], ANCHOR_WEIGHT * identity])
        misses = np.concatenate([now * weights, ANCHOR_WEIGHT * (logarithms - start)])
        logarithms = logarithms - np.linalg.lstsq(matrix, misses, rcond=None)[0].clip(-0.4, 0.4)
    return {name: float(f"{own:.3g}") for name, own in zip(CYCLES, np.exp(logarithms), strict=True)}


@lru_cache(maxsize=4)
def _plans(layer: Layer) -> dict[Tiling, PersistentPlan]:
    return {plan.geometry.tiling: plan for plan in every_plan(layer, H100)}


def main(*paths: str) -> None:
    readers = {".csv": read_sweep, ".json": read_report}
    problems = [own for path in map(Path, paths) for own in readers[path.suffix](path)]
    prices = fitted(problems)
    print("CYCLES = {", *(f'    "{name}": {own},' for name, own in prices.items()), "}", sep="\n")
    for label, own in (("today's prices", CYCLES), ("these", prices)):
        found = regrets(problems, own)
        print(f"{label} choose {np.mean(found):.3f}× the best time, and at worst {max(found):.2f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
