"""A module's call as operators that torch can see, for compilers and transforms.

Dynamo traces this file. It must not hash a size, branch on one, or touch a `Cell`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rnngpu import cells
from rnngpu.backends.base import Layout
from rnngpu.nn.modes import constant_in_graphs
from rnngpu.nn.naming import cell_named, described, name_of_built_in
from rnngpu.nn.operands import Operands
from rnngpu.nn.operators import recurrence
from rnngpu.nn.stack import Options, Stack, output_and_states, stack_of
from rnngpu.signature import Signature
from rnngpu.trace.cell import Cell, Input, RandomMask


class Arguments(NamedTuple):
    """Validated, with a batch axis. A packed input is `[rows, 1, features]`."""

    x: Tensor
    initial: Sequence[Tensor]  # none for zeros
    weights: Sequence[Tensor]
    dtype: torch.dtype
    inputs: Mapping[str, Tensor]
    lengths: Tensor | None = None
    mask: Tensor | None = None
    resets: Tensor | None = None
    packed: Layout | None = None


class _CellName(NamedTuple):
    """Stands in for a cell, in the messages of errors."""

    name: str


class _Rate(NamedTuple):
    """Stands in for a random mask."""

    p: float


def built_in_name(family: str, options: Options = ()) -> str:
    return _built_in_name(family, tuple([(name, _fixed(own)) for name, own in options]))


def stack_named(name: str, *settings: Any) -> Stack:
    """`stack_of`, for the cell of that name."""
    if not is_dynamo_compiling():
        return stack_of(cell_named(name), *settings)
    title, sizes, absent, states, output, inputs, draws, names, shapes = _facts(name, *settings)
    given = {key: Input(width, each, None) for key, width, each, p in inputs if p is None}
    masks = {
        key: Input(width, each, cast(RandomMask, _Rate(p)))
        for key, width, each, p in inputs
        if p is not None
    }
    signature, (features, hidden, layers, directions) = (
        Signature({}, states, output, given, masks),
        sizes,
    )
    # Dynamo 2.11 cannot compare a shape with a tuple that is itself part of a constant result.
    cell, shapes = cast(Cell, _CellName(title)), {key: (*shape,) for key, shape in shapes}
    return Stack(
        cell, features, hidden, layers, directions, absent, signature, draws, names, shapes
    )


def run_composed(
    name: str,
    stack: Stack,
    arguments: Arguments,
    reverse: tuple[bool, ...] = (False,),
    batch_first: bool = False,
    all_states: bool = False,
    tf32_switch: str = "rnn",
    dropout: float = 0.0,
    recompute: int = False,
) -> list[Tensor]:
    """As `run_stack`, and with the same draws from the generator."""
    x, initial, weights, dtype, inputs, lengths, mask, resets, packed = arguments
    switches = batch_first, all_states, tf32_switch, _fixed(recompute)
    layer = _described(name, stack.hidden, tuple(stack.absent), reverse, *switches)
    directions, count = stack.directions, len(weights) // stack.layers
    batch = packed.batch if packed is not None else x.shape[0 if batch_first else 1]
    wide = torch.float64 if dtype is torch.float64 else torch.float32

    def blank(own: Input) -> Tensor:
        if own.each_step:
            return torch.empty((*x.shape[:2], directions * own.width), dtype=dtype, device=x.device)
        return torch.empty((directions, batch, own.width), dtype=wide, device=x.device)

    given = []
    for key, own in stack.signature.given.items():
        if own.each_step:
            tensor = inputs[key].to(dtype).expand(-1, -1, own.width)
            given.append(tensor.repeat(1, 1, directions))
        else:
            given.append(inputs[key].to(wide).expand(-1, own.width).repeat(directions, 1, 1))
    x, finals = x.to(dtype), []
    for index in range(stack.layers):
        if index and dropout:
            x = torch.dropout(x, dropout, True)
        masks = [
            torch.bernoulli(blank(own), 1 - float(own.mask.p))
            for own in stack.signature.masks.values()
            if stack.draws and own.mask is not None
        ]
        states = [state.narrow(0, index * directions, directions) for state in initial]
        own_weights = [weight.to(dtype) for weight in weights[index * count : (index + 1) * count]]
        operands = x, states, own_weights, [*given, *masks], lengths, mask, resets, layer
        # A packed input's steps are data, which no graph can hold.
        x, *final = (
            recurrence(*operands) if packed is None else Operands(*operands).interpreted(packed)
        )
        if all_states:
            x, *final = output_and_states(stack, batch_first, x)
        finals.append(final)
    if stack.layers == 1 and not all_states:
        return [x, *finals[0]]
    return [x, *[torch.cat(own, int(all_states)) for own in zip(*finals, strict=True)]]


def _fixed(setting: Any) -> Any:
    """Dynamo may have made a symbol of a number."""
    if not (
        is_dynamo_compiling()
        and isinstance(setting, (float, int))
        and not isinstance(setting, bool)
    ):
        return setting
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(setting)


@constant_in_graphs
def _built_in_name(family: str, options: Options) -> str:
    return name_of_built_in(getattr(cells, family).variant(**dict(options)))


@constant_in_graphs
def _facts(name: str, *settings: Any) -> tuple[Any, ...]:
    """A stack in plain numbers and strings."""
    stack = stack_of(cell_named(name), *settings)
    own = stack.signature
    inputs = tuple(
        (key, width, each_step, float(mask.p) if mask else None)
        for key, (width, each_step, mask) in (own.given | own.masks).items()
    )
    sizes = stack.features, stack.hidden, stack.layers, stack.directions
    head = stack.cell.name, sizes, tuple(stack.absent), own.states, own.output
    return *head, inputs, stack.draws, stack.names, tuple(stack.shapes.items())


@constant_in_graphs
def _described(
    name: str,
    hidden: int,
    absent: tuple[str, ...],
    reverse: tuple[bool, ...],
    batch_first: bool,
    all_states: bool,
    tf32_switch: str,
    recompute: int,
) -> str:
    return described(
        name,
        hidden_size=hidden,
        absent=sorted(absent),
        reverse=reverse,
        batch_first=batch_first,
        all_states=all_states,
        tf32_switch=tf32_switch,
        **({"recompute": recompute} if recompute else {}),
    )
