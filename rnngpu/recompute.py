"""Trains in less memory: keeps the states between chunks of steps, and runs each chunk again.

Each direction counts chunks from its own start, so both still share every launch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from rnngpu.arrays import Array, Kit
from rnngpu.backends.base import Layout
from rnngpu.dispatch import Request, route_for
from rnngpu.dtypes import wide_dtype
from rnngpu.engine import (
    NO_INPUTS,
    THE_INPUT,
    Gradients,
    Outputs,
    Parameters,
    Route,
    Wanted,
    saved_sequence_inputs,
    sequence_inputs_to_save,
)
from rnngpu.layer import Call
from rnngpu.timeline import Timeline
from rnngpu.trace.cell import state_widths
from rnngpu.trace.input_product import INPUT

USUAL_CHUNKS = 8  # more would save little, since the output and the input's gradient stay whole
_STARTS = "starts"  # each chunk's initial states, side by side


def check_recompute(recompute: Any) -> None:
    if not isinstance(recompute, Integral):
        kind = type(recompute).__name__
        raise TypeError(f"recompute must be a bool or a number of steps, got {kind}")
    if int(recompute) < 0:
        raise ValueError(f"recompute is {recompute}, but cannot be negative")


def prepare(request: Request, kit: Kit, timeline: Timeline, recompute: int) -> Routed:
    """`recompute` is the steps in a chunk, True for the usual number of chunks, or 0 for none."""
    steps = timeline.layout.steps
    chunk = -(-steps // USUAL_CHUNKS) if recompute is True else int(recompute)
    if not (request.training and 0 < chunk < steps):
        return Call.prepare(request, kit, timeline)
    # A chunk of packed input is padded, since the directions meet different batch sizes.
    form = request.form._replace(masked=request.form.masked or request.packed)
    features = request.features if request.directions == 1 else 0
    request = request._replace(form=form, packed=False, features=features)
    routes = route_for(request, kit), route_for(request._replace(training=False), kit)
    return ChunkedCall(*routes, kit, timeline, request.dtype, chunk, state_widths(*form[:2]))


class ChunkedCall(NamedTuple):
    """Stands in for a `Call` that was routed for training."""

    route: Route
    inference: Route
    kit: Kit
    timeline: Timeline
    dtype: str
    chunk: int
    state_widths: tuple[int, ...]

    def forward(
        self,
        parameters: Parameters,
        x: Array,
        initial: Sequence[Array | None],
        inputs: Mapping[str, Array] = NO_INPUTS,
    ) -> Outputs:
        kit, layout, passes = self.kit, self.timeline.layout, self.route.passes
        firsts, directions = range(0, layout.steps, self.chunk), len(parameters)
        shape = (len(firsts), directions, layout.batch, max(sum(self.state_widths), 1))
        saved = {_STARTS: kit.zeros(shape, wide_dtype(self.dtype))}
        saved |= sequence_inputs_to_save(passes, inputs)
        saved |= {buffer: inputs[name] for name, buffer in passes.step_inputs.items()}
        saved[INPUT] = kit.dense(x, self.dtype)
        y = kit.empty((layout.rows, directions * passes.forward.buffers["y"].width), self.dtype)
        states = initial
        for index, first in enumerate(firsts):
            for start, state in zip(self._starts(saved, index), states, strict=True):
                start[...] = 0 if state is None else state
            chunk = _Chunk(self, first)
            part, states, _ = self._run(self.inference, chunk, parameters, saved, index)
            chunk.put(y, part)
        return Outputs(y, tuple(states), saved)

    def backward(
        self,
        parameters: Parameters,
        saved: Mapping[str, Array],
        d_y: Array | None,
        d_final: Sequence[Array | None],
        wanted: Wanted,
    ) -> Gradients:
        kit, wide = self.kit, wide_dtype(self.dtype)
        d_x = kit.zeros(saved[INPUT].shape, self.dtype) if THE_INPUT in wanted else None
        totals: list[dict[str, Array]] = [{} for _ in parameters]
        for index in reversed(range(len(saved[_STARTS]))):
            chunk = _Chunk(self, index * self.chunk)
            call = Call(self.route, kit, chunk.timeline, self.dtype)
            kept = self._run(self.route, chunk, parameters, saved, index).saved
            d_part = None if d_y is None else chunk.take(d_y)
            d_parameters, d_part, d_final = call.backward(parameters, kept, d_part, d_final, wanted)
            del kept  # before the next chunk's buffers are made
            if d_x is not None:
                chunk.add(d_x, d_part)
            for total, own in zip(totals, d_parameters, strict=True):
                total.update(
                    (name, total[name] + d if name in total else kit.dense(d, wide))
                    for name, d in own.items()
                )
        narrowed = [{name: kit.dense(d, self.dtype) for name, d in own.items()} for own in totals]
        return Gradients(narrowed, d_x, tuple(d_final))

    def _run(
        self,
        route: Route,
        chunk: _Chunk,
        parameters: Parameters,
        saved: Mapping[str, Array],
        index: int,
    ) -> Outputs:
        passes = route.passes
        inputs = saved_sequence_inputs(passes, saved)
        inputs |= {name: chunk.take(saved[buffer]) for name, buffer in passes.step_inputs.items()}
        call = Call(route, self.kit, chunk.timeline, self.dtype)
        return call.forward(
            parameters, chunk.input(saved[INPUT]), self._starts(saved, index), inputs
        )

    def _starts(self, saved: Mapping[str, Array], index: int) -> list[Array]:
        edges = pairwise(accumulate(self.state_widths, initial=0))
        return [saved[_STARTS][index, :, :, first:end] for first, end in edges]


Routed = Call | ChunkedCall


class _Chunk:
    """The steps from `first` on, in each direction's own order. Its matrices have a row for each
    token, and the directions' columns side by side."""

    def __init__(self, call: ChunkedCall, first: int) -> None:
        self.kit, (whole, reverse, flags, _) = call.kit, call.timeline
        steps = min(call.chunk, whole.steps - first)
        kind = _Padded if whole.offsets is None else _Packed
        self.stretches = [
            kind(call.kit, whole, whole.steps - first - steps if backwards else first, steps)
            for backwards in reverse
        ]
        own_flags = tuple(own.flags(of) for own, of in zip(self.stretches, flags, strict=True))
        layout = Layout(steps, whole.batch, whole.batch_first)
        self.timeline = Timeline(layout, reverse, own_flags, apart=len(reverse) > 1)

    def input(self, x: Array) -> Array:
        """For each direction its own tokens of `x`, which has columns for only one."""
        parts = [stretch.take(x, slice(None)) for stretch in self.stretches]
        if self.timeline.apart and "active" in self.timeline.flags[0]:
            keeps = (own["active"] for own in self.timeline.flags)
            parts = list(map(self.kit.zero_rows, parts, keeps))
        return self._joined(parts)

    def take(self, matrix: Array) -> Array:
        return self._joined([own.take(matrix, columns) for own, columns in self._shares(matrix)])

    def put(self, matrix: Array, part: Array) -> None:
        for stretch, columns in self._shares(part):
            place, values = stretch.paired(matrix, columns, part[:, columns])
            place[...] = values

    def add(self, d_x: Array, part: Array) -> None:
        for stretch, columns in self._shares(part):
            place, values = stretch.paired(d_x, slice(None), part[:, columns])
            place += values

    def _shares(self, matrix: Array) -> Iterator[tuple[_Padded | _Packed, slice]]:
        width = matrix.shape[1] // len(self.stretches)
        return ((own, slice(k * width, (k + 1) * width)) for k, own in enumerate(self.stretches))

    def _joined(self, parts: list[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self.kit.concatenate(parts)


class _Padded:
    """Some steps of padded input."""

    def __init__(self, kit: Kit, whole: Layout, first: int, steps: int) -> None:
        self.kit, times, every = kit, slice(first, first + steps), slice(None)
        self.axes = (whole.batch, whole.steps) if whole.batch_first else (whole.steps, whole.batch)
        self.index = (every, times) if whole.batch_first else (times, every)

    def flags(self, flags: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: self.kit.dense(flag.reshape(self.axes)[self.index], "bool").ravel()
            for name, flag in flags.items()
        }

    def take(self, matrix: Array, columns: slice) -> Array:
        place = self._place(matrix, columns)
        return place.reshape(-1, place.shape[2])

    def paired(self, matrix: Array, columns: slice, part: Array) -> tuple[Array, Array]:
        """A view of the steps in a dense matrix, and the part in the same shape."""
        place = self._place(matrix, columns)
        return place, part.reshape(place.shape)

    def _place(self, matrix: Array, columns: slice) -> Array:
        return matrix.reshape(*self.axes, -1)[(*self.index, columns)]


class _Packed:
    """Some steps of packed input. Where a sequence has no token, the step is masked."""

    def __init__(self, kit: Kit, whole: Layout, first: int, steps: int) -> None:
        assert whole.offsets is not None
        offsets = whole.offsets[first : first + steps + 1, None]
        rows = offsets[:-1] + np.arange(whole.batch)
        active = (rows < offsets[1:]).ravel()
        self.tokens = slice(int(offsets[0, 0]), int(offsets[-1, 0]))
        self.rows = kit.from_host(rows.ravel() * active, "int64")
        self.present = kit.from_host(np.flatnonzero(active), "int64")
        self.kit, self.active = kit, kit.from_host(active, "bool")

    def flags(self, flags: Mapping[str, Array]) -> dict[str, Array]:
        return {"active": self.active}

    def take(self, matrix: Array, columns: slice) -> Array:
        # The states' gradients count even at a masked step, if all states are returned.
        return self.kit.zero_rows(matrix[self.rows, columns], self.active)

    def paired(self, matrix: Array, columns: slice, part: Array) -> tuple[Array, Array]:
        return matrix[self.tokens, columns], part[self.present]
