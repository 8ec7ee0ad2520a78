"""A module's layers: their weights, the precision of a call, and the loop over them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from rnngpu.dispatch import Request
from rnngpu.dtypes import ITEM_BYTES, wide_dtype
from rnngpu.engine import NO_INPUTS
from rnngpu.layer import request_for
from rnngpu.nn.function import Site, infer, record
from rnngpu.nn.inputs import drawn_masks, spread_inputs
from rnngpu.nn.kit import DTYPE_NAMES, DTYPES, TorchKit
from rnngpu.nn.modes import allows_tf32, autocast_dtype, is_castable
from rnngpu.recompute import prepare
from rnngpu.signature import Signature, signature_of
from rnngpu.timeline import Timeline
from rnngpu.trace.cell import Cell, gate_count

Options = tuple[tuple[str, object], ...]

_COMPUTED = frozenset(DTYPES[name] for name in ITEM_BYTES)


class Stack(NamedTuple):
    """All that follows from a module's settings."""

    cell: Cell
    features: int
    hidden: int
    layers: int
    directions: int
    absent: frozenset[str]
    signature: Signature
    draws: bool  # random masks
    names: tuple[str, ...]  # of one direction's weights, as the cell knows them
    shapes: dict[str, tuple[int, ...]]  # of all weights, by the module's names and in its order


@lru_cache(maxsize=256)
def stack_of(
    cell: Cell,
    features: int,
    hidden: int,
    absent: tuple[str, ...],
    layers: int | None,
    directions: int,
    training: bool = False,
) -> Stack:
    """`layers` is None for a module of one step, whose weights' names have no suffix."""
    features, hidden = int(features), int(hidden)  # stock cells take NumPy's integers too
    if hidden < 1:  # which stock cells, unlike stock layers, let through
        raise ValueError(f"hidden_size must be at least 1, got {hidden}")
    signature = signature_of(cell, hidden)
    recurrent = {k: v for k, v in signature.parameters.items() if k not in absent}
    lacking = frozenset(signature.parameters.keys() - recurrent)
    lacking = lacking if training else lacking.union(signature.masks)
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in range(layers or 1):
        below = directions * signature.output if layer else features
        own = {"weight_ih": (gate_count(cell) * hidden, below), **recurrent}
        for direction in ("", "_reverse")[:directions]:
            suffix = "" if layers is None else f"_l{layer}{direction}"
            shapes |= {name + suffix: shape for name, shape in own.items()}
    sizes, draws = (features, hidden, layers or 1, directions), training and bool(signature.masks)
    return Stack(cell, *sizes, lacking, signature, draws, tuple(own), shapes)


@lru_cache(maxsize=256)
def variant_of(cell: Cell, option: str, value: object, others: Options = ()) -> Cell:
    return cell.variant(**{option: value}, **dict(others))


class Prepared(NamedTuple):
    """A validated call. Nothing of the recurrence has been launched."""

    stack: Stack
    kit: TorchKit
    timeline: Timeline
    request: Request  # of the first layer
    x: Tensor
    initial: Sequence[Tensor | None]
    weights: Sequence[Tensor]
    state_axes: tuple[int, ...]  # of one layer
    inputs: Mapping[str, Tensor] = NO_INPUTS

    @property
    def upper_request(self) -> Request:
        """Of each layer above the first."""
        return self.request._replace(features=self.stack.directions * self.stack.signature.output)

    @property
    def has_no_values(self) -> bool:
        return self.request.batch == 0 or self.x.is_meta


def read_weights(
    module: torch.nn.Module, stack: Stack, x: Tensor, dtype_error: type[Exception]
) -> tuple[list[Tensor], torch.dtype]:
    """Each weight, read once and checked since kernels take raw pointers, and the call's dtype."""
    device, registered = x.device, module._parameters
    autocast = autocast_dtype(x)
    dtype = x.dtype if autocast is None else autocast
    weights = []
    for name, shape in stack.shapes.items():
        weight = registered.get(name)
        if weight is None:  # pruned, parametrized, or a replica's
            weight = getattr(module, name)
        if weight is None or weight.shape != shape:
            got = None if weight is None else tuple(weight.shape)
            raise RuntimeError(f"{name} must have shape {shape}, got {got}")
        if weight.device != device:
            raise RuntimeError(f"input is on {device}, but {name} is on {weight.device}")
        if weight.dtype is not dtype and (autocast is None or not is_castable(weight)):
            raise dtype_error(f"input has dtype {x.dtype}, but {name} has {weight.dtype}")
        weights.append(weight)
    if dtype not in _COMPUTED:
        raise dtype_error(f"input has dtype {dtype}, but must be one of {', '.join(ITEM_BYTES)}")
    return weights, dtype


def request_of(
    stack: Stack,
    timeline: Timeline,
    dtype: torch.dtype,
    tf32_switch: str,
    training: bool,
    all_states: bool = False,
) -> Request:
    tf32 = allows_tf32(dtype, tf32_switch)
    layer = stack.cell, stack.features, stack.hidden, stack.absent
    return request_for(*layer, timeline, DTYPE_NAMES[dtype], tf32, training, all_states)


def run_stack(prepared: Prepared, dropout: float = 0.0, recompute: int = 0) -> Sequence[Tensor]:
    """The output, and then the wide final states or, on request, the states at every step."""
    stack, kit, timeline, request, x, initial, weights, state_axes, inputs = prepared
    if not request.batch or x.is_meta:
        return _without_values(prepared)
    run, all_states = record if request.training else infer, request.form.all_states
    with kit.current():
        call = prepare(request, kit, timeline, recompute)
        if inputs:
            inputs = spread_inputs(stack.signature.given, inputs, call)
        site = Site(call, stack.names, len(initial), state_axes, inputs, request.form)
        if stack.layers == 1 and not (stack.draws or all_states):
            return run(site, x, *initial, *weights)
        count = len(weights) // stack.layers
        absent = (None,) * stack.layers
        by_layer = [absent if state is None else state.chunk(stack.layers) for state in initial]
        finals = []
        for layer, *states in zip(range(stack.layers), *by_layer, strict=True):
            if layer == 1:
                site = site._replace(call=prepare(prepared.upper_request, kit, timeline, recompute))
            if layer and dropout:
                x = torch.dropout(x, dropout, True)
            if stack.draws:
                site = site._replace(inputs={**inputs, **drawn_masks(stack.signature.masks, call)})
            x, *final = run(site, x, *states, *weights[layer * count : (layer + 1) * count])
            if all_states:
                x, *final = output_and_states(stack, timeline.layout.batch_first, x)
            finals.append(final)
    if stack.layers == 1 and not all_states:
        return (x, *final)
    return (x, *[torch.cat(own, int(all_states)) for own in zip(*finals, strict=True)])


def returned_state(final: Tensor, initial: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A wide final state stays wide only if it came so."""
    if final.dtype is dtype or (initial is not None and initial.dtype is final.dtype):
        return final
    return final.to(dtype)


def output_and_states(stack: Stack, batch_first: bool, y: Tensor) -> list[Tensor]:
    """Splits each direction's columns. The states become `[steps, directions, batch, width]`."""
    signature = stack.signature
    by_direction = y.view(*y.shape[:-1], stack.directions, sum(signature.widths))
    output, *states = by_direction.split_with_sizes(signature.widths, -1)
    if y.dim() == 3:
        order = (1, 2, 0, 3) if batch_first else (0, 2, 1, 3)
        states = [state.permute(order) for state in states]
    return [output.flatten(-2).contiguous(), *states]


def _without_values(prepared: Prepared) -> list[Tensor]:
    """For an empty batch or the meta device: the right shapes, joined to the graph."""
    stack, _, timeline, request, x, initial, weights, state_axes, _ = prepared
    link = torch.stack([t.sum().float() for t in (x, *initial, *weights) if t is not None]).sum()
    signature, all_states = stack.signature, request.form.all_states
    columns = stack.directions * (sum(signature.widths) if all_states else signature.output)
    y = link.to(DTYPES[request.dtype]).expand(*x.shape[:-1], columns).clone()
    if all_states:
        y, *states = output_and_states(stack, timeline.layout.batch_first, y)
        return [y, *(torch.cat([state] * stack.layers, 1) for state in states)]
    axes = (stack.layers * state_axes[0], *state_axes[1:]) if state_axes else ()
    wide = link.to(DTYPES[wide_dtype(request.dtype)])
    return [y, *(wide.expand(*axes, width).clone() for width in signature.states)]
