"""A cell's untrained inputs, as the engine takes them: the caller's, and the random masks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnngpu.dtypes import wide_dtype
from rnngpu.nn.modes import has_tangent
from rnngpu.recompute import Routed
from rnngpu.signature import Signature, check_input_names, check_input_shape
from rnngpu.trace.cell import Cell, Input


def checked_inputs(
    cell: Cell,
    signature: Signature,
    inputs: Any,
    input: Tensor | PackedSequence,
    batch_axis: tuple[int, ...],
) -> dict[str, Tensor]:
    """Each with the input's leading axes, or else with the batch's, in the order that it runs."""
    check_input_names(cell, signature, inputs)
    packed = input if isinstance(input, PackedSequence) else None
    x = input.data if isinstance(input, PackedSequence) else input
    checked = {}
    for name, (width, each_step, _) in signature.given.items():
        what, own = f"inputs[{name!r}]", inputs[name]
        if each_step and packed is not None:
            own = _packed_data(what, own, packed)
        if not isinstance(own, Tensor) or own.is_complex():
            got = own.dtype if isinstance(own, Tensor) else type(own).__name__
            raise TypeError(f"{what} must be a tensor of real numbers, got {got}")
        if own.requires_grad or has_tangent(own):
            raise ValueError(
                f"{what} requires grad, but a cell's inputs get no gradient; detach it, or make "
                "it part of the layer's input"
            )
        if own.device != x.device:
            raise RuntimeError(f"{what} is on {own.device}, but input is on {x.device}")
        axes = tuple(x.shape[:-1]) if each_step else batch_axis
        check_input_shape(name, tuple(own.shape), axes, width)
        if not each_step and packed is not None and packed.sorted_indices is not None:
            own = own.index_select(0, packed.sorted_indices)
        checked[name] = own
    return checked


def spread_inputs(
    declared: Mapping[str, Input], inputs: Mapping[str, Tensor], call: Routed
) -> dict[str, Tensor]:
    """Copies, one for each direction, which the caller's later edits cannot reach."""
    spread = {}
    for name, tensor in inputs.items():
        own = declared[name]
        spread[name] = target = _blank(own, call)
        if own.each_step:
            target, tensor = target.view(*tensor.shape[:-1], -1, own.width), tensor.unsqueeze(-2)
        target.copy_(tensor)
    return spread


def drawn_masks(masks: Mapping[str, Input], call: Routed) -> dict[str, Tensor]:
    """For one layer, from torch's generator for the device."""
    return {
        name: _blank(own, call).bernoulli_(1 - float(own.mask.p))
        for name, own in masks.items()
        if own.mask
    }


def _blank(declared: Input, call: Routed) -> Tensor:
    layout, directions = call.timeline.layout, len(call.timeline.reverse)
    blank: Tensor = (
        call.kit.empty((layout.rows, directions * declared.width), call.dtype)
        if declared.each_step
        else call.kit.empty((directions, layout.batch, declared.width), wide_dtype(call.dtype))
    )
    return blank


def _packed_data(what: str, own: Any, packed: PackedSequence) -> Tensor:
    if not isinstance(own, PackedSequence):
        raise TypeError(f"{what} must be a PackedSequence, as input is, got {type(own).__name__}")
    if not torch.equal(own.batch_sizes, packed.batch_sizes):
        raise ValueError(f"{what} must be packed with the same lengths as input")
    return own.data
