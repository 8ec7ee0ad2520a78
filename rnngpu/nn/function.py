"""One routed layer as a node of torch's autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from rnngpu.engine import NO_INPUTS, THE_INPUT
from rnngpu.layer import Call
from rnngpu.nn.kit import DTYPE_NAMES, DTYPES
from rnngpu.nn.modes import check_unbatched
from rnngpu.trace.input_product import INPUT


class Site(NamedTuple):
    """What a layer's call needs besides its tensors: `x`, the states, and then the weights."""

    call: Call
    names: tuple[str, ...]  # of one direction's weights
    states: int
    state_axes: tuple[int, ...]  # the caller's shape for (directions, batch)
    inputs: Mapping[str, Tensor] = NO_INPUTS  # untrained, and never the caller's own tensors


def infer(site: Site, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    """The output and the wide final states, with nothing kept."""
    call, _, states, _, _ = site
    x, weights = _autocast(call, x, tensors[states:])
    return _forward(site, x, tensors[:states], weights)[0]


def record(site: Site, x: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    """The same, for a site that was routed for training."""
    return _apply_recurrence(site, x, *tensors)[:-1]


class Recurrence(torch.autograd.Function):
    """Its last output is a saved buffer, by which a second derivative finds this node again."""

    @staticmethod
    def forward(ctx: Any, site: Site, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        call = site.call
        x, weights = _autocast(call, x, tensors[site.states :])
        outputs, saved = _forward(site, x, tensors[: site.states], weights)
        rows = saved.pop(INPUT)
        if call.route.backend.on_host and rows.data_ptr() == x.data_ptr():
            # It came back through NumPy without the counter that tells of an in-place edit.
            rows = x.view_as(rows)
        # What others hold goes last, since the buffer that becomes an output must be our own.
        saved[INPUT] = rows
        if site.inputs:
            for name in call.route.passes.step_inputs.values():
                saved[name] = saved.pop(name)
            site = site._replace(inputs=NO_INPUTS)  # so that autograd alone keeps them alive
        buffers = tuple(saved.values())
        ctx.site, ctx.buffer_names, ctx.x_shape = site, tuple(saved), x.shape
        ctx.flag_versions = _flag_versions(call)
        ctx.save_for_backward(*buffers, *weights)
        ctx.set_materialize_grads(False)
        return (*outputs, buffers[0])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        check_unbatched(incoming)
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return (None, *_backward(ctx, saved, incoming))
        with torch.no_grad():
            gradients = _backward(ctx, saved, incoming)
        return (None, *NoSecondDerivative.apply(gradients, saved[0], *incoming))  # type: ignore[no-untyped-call]


# `Function.apply` only adds what torch.func needs, at a cost for each argument.
_apply_recurrence: Callable[..., tuple[Tensor, ...]] = super(
    torch.autograd.Function, Recurrence
).apply


class NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that every path through them raises."""

    @staticmethod
    def forward(
        ctx: Any, gradients: list[Tensor | None], *sources: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> NoReturn:
        raise NotImplementedError(
            "rnngpu's layers have no second derivative; rnngpu.restore(model) gives torch's, "
            "which have one outside cuDNN"
        )


def _autocast(call: Call, x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
    """Once for both passes, and before any backend widens them again."""
    dtype = DTYPES[call.dtype]
    if weights[0].dtype is not dtype:
        weights = [call.kit.dense(weight, call.dtype) for weight in weights]
    return x if x.dtype is dtype else call.kit.dense(x, call.dtype), weights


def _forward(
    site: Site, x: Tensor, initial: Sequence[Tensor | None], weights: Sequence[Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    call, _, _, state_axes, inputs = site
    shape, has_three_axes = x.shape, len(state_axes) == 2
    y, final, saved = call.forward(
        _by_direction(site, weights),
        x.flatten(0, 1) if len(shape) == 3 else _as_rows(x),
        initial if has_three_axes else _in_three_axes(site, initial),
        inputs,
    )
    # A view could be neither edited nor detached in place, so these are reshaped where they lie.
    if len(shape) == 3:
        y.resize_(shape[0], shape[1], y.shape[1])
    elif len(shape) == 1:
        y.resize_(y.shape[1])
    return (y, *(final if has_three_axes else _in_callers_axes(site, final))), saved


def _backward(
    ctx: Any, saved: Sequence[Tensor], incoming: Sequence[Tensor | None]
) -> list[Tensor | None]:
    site: Site = ctx.site
    call, names, states, _, _ = site
    if _flag_versions(call) != ctx.flag_versions:
        raise RuntimeError(
            "mask or resets has been modified by an inplace operation since the layer's call, "
            "and the gradient needs it; give the layer a clone"
        )
    needed = ctx.needs_input_grad
    needed_states, needed_weights = needed[2 : 2 + states], needed[2 + states :]
    wanted = {names[index % len(names)] for index, need in enumerate(needed_weights) if need}
    if needed[1]:
        wanted.add(THE_INPUT)
    d_y, *d_final, _ = incoming
    d_weights, d_x, d_initial = call.backward(
        _by_direction(site, saved[len(ctx.buffer_names) :]),
        # A saved-tensor hook may hand the same values back in another order, or misaligned.
        {
            name: call.kit.dense(buffer, DTYPE_NAMES[buffer.dtype])
            for name, buffer in zip(ctx.buffer_names, saved, strict=False)
        },
        None if d_y is None else _as_rows(d_y),
        _in_three_axes(site, d_final),
        wanted,
    )
    d_states = zip(_in_callers_axes(site, d_initial), needed_states, strict=True)
    # Autograd casts each gradient to its tensor's dtype.
    return [
        None if d_x is None else d_x.view(*ctx.x_shape),
        *[d_state if need else None for d_state, need in d_states],
        *[own.get(name) for own in d_weights for name in names],
    ]


def _flag_versions(call: Call) -> list[int]:
    """Flags may be the caller's own tensors. Autograd would not watch them under a hook."""
    return [flag._version for own in call.timeline.flags for flag in own.values()]


def _as_rows(tensor: Tensor) -> Tensor:
    rank = tensor.dim()
    return tensor if rank == 2 else tensor.flatten(0, 1) if rank == 3 else tensor[None]


def _by_direction(site: Site, weights: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    names = site.names
    if len(weights) == len(names):
        return [dict(zip(names, weights, strict=True))]
    starts = range(0, len(weights), len(names))
    return [dict(zip(names, weights[start:], strict=False)) for start in starts]


def _in_three_axes(site: Site, states: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    if len(site.state_axes) == 2:
        return states
    shape = (len(site.call.timeline.reverse), site.call.timeline.layout.batch, -1)
    return [None if state is None else state.reshape(shape) for state in states]


def _in_callers_axes(site: Site, states: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(site.state_axes) == 2:
        return states
    return [state.resize_(*site.state_axes, state.shape[2]) for state in states]
