"""Estimates the time of a step of a persistent plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rnngpu.backends import costs
from rnngpu.backends.base import Problem
from rnngpu.backends.costs import CYCLES_A_MICROSECOND
from rnngpu.backends.cuda.device import Device
from rnngpu.backends.cuda.persistent.cycles import CYCLES
from rnngpu.backends.cuda.persistent.geometry import Geometry, ceil_div
from rnngpu.backends.cuda.persistent.work import work_of
from rnngpu.dtypes import ITEM_BYTES

OVERLAP = 3  # the norm that joins the time on the SM with the time that memory needs
GROUP_SMS = 16
START_MICROSECONDS = 3.0
FRAGMENT_MICROSECONDS = 0.5  # a warp reads its weights one fragment after another

# How much longer than on an H100 an mma takes. Other cards sum in float32 at half their rate.
_MMA_SLOWDOWNS = {"sm_80": 1.25, "sm_90": 1.0, "sm_100": 1.0}, 2.5


class Step(NamedTuple):
    """One step of the whole batch. Teams that have several tiles take `rounds` turns at it."""

    work: Mapping[str, float]
    rounds: int
    memory_microseconds: float

    def microseconds(self, cycles: Mapping[str, float] = CYCLES) -> float:
        on_sm = self.rounds * sum(cycles[unit] * count for unit, count in self.work.items())
        times = on_sm / CYCLES_A_MICROSECOND, cycles["memory"] * self.memory_microseconds
        return float(sum(time**OVERLAP for time in times) ** (1 / OVERLAP))

    @property
    def arithmetic_microseconds(self) -> float:
        """With the tensor cores and the special-function units at their peak rates."""
        cycles = 4 * self.work["mmas"] + 8 * self.work["special"]
        return self.rounds * cycles / CYCLES_A_MICROSECOND


def most_teams(geometry: Geometry, device: Device) -> int:
    """A cluster lies within one group of SMs. Groups hold 16 or so, and one is usually short."""
    scope, peers, _, _ = geometry.tiling
    if scope == "cluster" and peers > 2:
        groups, rest = divmod(device.multiprocessors * 10 // 11, GROUP_SMS)
        return (groups * (GROUP_SMS // peers) + rest // peers) // geometry.heads
    return device.multiprocessors // geometry.blocks


def spread(tiles: int, directions: int, fitting: int) -> tuple[int, int]:
    """How many directions share a launch, and the teams that each gets."""
    together = directions if fitting >= directions else 1
    rounds = ceil_div(tiles, fitting // together)
    return together, ceil_div(tiles, rounds)


def step_of(problem: Problem, geometry: Geometry, device: Device, batch: int) -> Step:
    rows = geometry.tiling.rows
    tiles = ceil_div(batch, rows)
    together, teams = spread(tiles, problem.directions, most_teams(geometry, device))
    moved = costs.token_bytes(problem.program, problem.dtype)
    work: dict[str, float] = {**work_of(problem, geometry)}
    work["token_bytes"] = moved * min(rows, batch) / geometry.blocks
    work["mmas"] *= costs.for_device(_MMA_SLOWDOWNS, device)
    return Step(
        work,
        ceil_div(tiles, teams) * problem.directions // together,
        costs.token_time(device, moved * batch * problem.directions),
    )


def start_microseconds(problem: Problem, geometry: Geometry, device: Device) -> float:
    """Loading the weights, which matters only where one step is all there is."""
    weights = sum(own.weights.rows * own.weights.columns for own in problem.program.all_products)
    reading = costs.token_time(device, problem.directions * weights * ITEM_BYTES[problem.dtype])
    waiting = FRAGMENT_MICROSECONDS * sum(shape.fragments for shape in geometry.shapes)
    return START_MICROSECONDS + max(reading, waiting)


def saved_microseconds(problem: Problem, device: Device, batch: int) -> float:
    """A step's share of the library's input product, if the plan makes that needless."""
    if problem.program.input_product is None:
        return 0.0
    _, _, outputs, inputs, *_ = problem.program.input_product.weights
    tokens = batch * problem.directions
    return max(
        costs.token_time(device, tokens * (outputs + inputs) * ITEM_BYTES[problem.dtype]),
        costs.library_time(device, problem.dtype, problem.tf32, tokens * outputs * inputs),
    )
