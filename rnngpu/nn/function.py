"""One routed layer as a node of torch's autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import compress, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnngpu.engine import NO_INPUTS, THE_INPUT, Wanted, saved_sequence_inputs
from rnngpu.nn.derivatives import Slow, Tensors, densified, slow_gradients, with_graph
from rnngpu.nn.interpreter import interpret
from rnngpu.nn.kit import DTYPE_NAMES, DTYPES
from rnngpu.nn.modes import are_plain
from rnngpu.recompute import Routed
from rnngpu.trace.input_product import INPUT
from rnngpu.trace.step import Form

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


class Site(NamedTuple):
    """What a layer's call needs besides its tensors: `x`, the states, and then the weights."""

    call: Routed
    names: tuple[str, ...]  # of one direction's weights
    states: int
    state_axes: tuple[int, ...]  # the caller's shape for (directions, batch)
    inputs: Mapping[str, Tensor]  # untrained, and never the caller's own tensors
    form: Form


def infer(site: Site, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    """The output and the wide final states, with nothing kept."""
    call, states = site.call, site.states
    x, weights = _autocast(call, x, tensors[states:])
    return _forward(site, x, tensors[:states], weights)[0]


def record(site: Site, x: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    """The same, for a site that was routed for training."""
    return _apply_recurrence(site, x, *tensors)[: 1 + site.states]


class Recurrence(torch.autograd.Function):
    """The rows that it saves of `x` may be a view or a copy. They are then its last output, so that
    a second derivative can reach `x` through them, and `x` itself need not be kept."""

    @staticmethod
    def forward(ctx: Any, site: Site, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        call, initial, given = site.call, tensors[: site.states], tensors[site.states :]
        cast, weights = _autocast(call, x, given)
        outputs, saved = _forward(site, cast, initial, weights)
        rows = saved[INPUT]
        if call.route.backend.on_host and rows.data_ptr() == cast.data_ptr():
            # It came back through NumPy without the counter that tells of an in-place edit.
            rows = saved[INPUT] = cast.view_as(rows)
        if site.inputs:
            site = site._replace(inputs=NO_INPUTS)  # so that autograd alone keeps them alive
        has_initial, is_cast = bool(initial) and initial[0] is not None, weights is not given
        ctx.site, ctx.facts = site, (tuple(saved), x.shape, _flag_versions(call), has_initial)
        ctx.held = None
        originals: Sequence[Tensor] = ()
        if has_initial or is_cast:
            originals = _held(ctx, initial * has_initial + given * is_cast)
        ctx.save_for_backward(*saved.values(), *weights, *originals)
        ctx.set_materialize_grads(False)
        return (*outputs, rows) if x.requires_grad and rows is not x else outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Tensors:
        count = 1 + ctx.site.states
        incoming: Tensors = given[:count]
        d_rows = given[count] if len(given) > count else None
        if d_rows is not None and all(own is None for own in incoming):
            gradients: list[Tensor | None] = [None] * (len(ctx.needs_input_grad) - 1)
        elif are_plain(incoming) and not torch.is_grad_enabled():
            gradients = _backward(ctx, ctx.saved_tensors, incoming)
        else:
            gradients = _unusual_backward(ctx, densified(incoming))
        if ctx.held and not _keeps_graph():
            ctx.held = None
        if d_rows is not None:
            d_x, d_rows = gradients[0], d_rows.reshape(ctx.facts[1])
            gradients[0] = d_rows if d_x is None else d_x + d_rows
        return (None, *gradients)


# `Function.apply` only adds what torch.func needs, at a cost for each argument.
_apply_recurrence: Callable[..., tuple[Tensor, ...]] = super(
    torch.autograd.Function, Recurrence
).apply


def _held(ctx: Any, originals: Sequence[Tensor]) -> Sequence[Tensor]:
    """Keeps what only the slow path reads, or returns it to be saved under the hooks of a
    checkpoint. Saving it always would forbid edits in place that do no harm to a gradient."""
    if _saved_tensor_hooks(False):
        return [own.clone() if own.is_inference() else own for own in originals]
    try:
        ctx.held = originals, [own._version for own in originals]
    except RuntimeError:  # a tensor from inference mode has no version, and its copy has one
        return _held(ctx, [own.clone() if own.is_inference() else own for own in originals])
    return ()


def _unusual_backward(ctx: Any, incoming: Tensors) -> list[Tensor | None]:
    """For gradients that were sparse, that are batched or dual, or that must have a graph."""
    saved, is_plain = ctx.saved_tensors, are_plain(incoming)
    if not is_plain:
        gradients = slow_gradients(*_slow_path(ctx, saved), incoming)
    else:
        with torch.no_grad():
            gradients = _backward(ctx, saved, incoming)
        if torch.is_grad_enabled():
            gradients = [*with_graph(gradients, *_slow_path(ctx, saved), incoming)]
    return gradients


def _slow_path(ctx: Any, saved: Sequence[Tensor]) -> tuple[Slow, Tensors]:
    """The call in plain operations, and the tensors that it takes, joined to the graph."""
    site: Site = ctx.site
    buffer_names, x_shape, flag_versions, has_initial = ctx.facts
    buffers, passes = dict(zip(buffer_names, saved, strict=False)), site.call.route.passes
    inputs = {name: buffers[own] for name, own in passes.step_inputs.items()}
    inputs |= saved_sequence_inputs(passes, buffers)
    end = len(buffers) + len(ctx.needs_input_grad) - 2 - site.states
    originals, versions = ctx.held or (saved[end:], None)
    initial = originals[: site.states] if has_initial else [None] * site.states
    weights = originals[site.states * has_initial :] or saved[len(buffers) : end]
    with torch.enable_grad(), torch._C._DisableFuncTorch():
        sources = [buffers[INPUT].reshape(x_shape), *initial, *weights]
    pairs = zip(ctx.needs_input_grad[1:], sources, strict=True)
    if (versions and versions != [own._version for own in originals]) or any(
        need and not own.requires_grad for need, own in pairs if own is not None
    ):
        raise RuntimeError(
            "the initial state or a weight has been modified by an inplace operation since the "
            "layer's call, and this derivative needs it; give the layer a clone"
        )
    return partial(_interpreted, site, inputs, flag_versions), sources


def _interpreted(
    site: Site, inputs: Mapping[str, Tensor], flag_versions: list[int], x: Tensor, *tensors: Any
) -> list[Tensor]:
    call, states = site.call, site.states
    _check_flags(call, flag_versions)
    arrays = (
        by_direction(site.names, tensors[states:]),
        _as_rows(x),
        _in_three_axes(site, tensors[:states]),
    )
    y, *final = interpret(site.form, call.dtype, call.timeline, *arrays, inputs)
    return [y.reshape(*x.shape[:-1], -1), *(own.reshape(*site.state_axes, -1) for own in final)]


def _autocast(
    call: Routed, x: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """Once for both passes, and before any backend widens them again."""
    dtype = DTYPES[call.dtype]
    if weights[0].dtype is not dtype:
        weights = [call.kit.dense(weight, call.dtype) for weight in weights]
    return x if x.dtype is dtype else call.kit.dense(x, call.dtype), weights


def _forward(
    site: Site, x: Tensor, initial: Sequence[Tensor | None], weights: Sequence[Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    call, _, _, state_axes, inputs, _ = site
    shape, has_three_axes = x.shape, len(state_axes) == 2
    y, final, saved = call.forward(
        by_direction(site.names, weights),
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


@lru_cache(maxsize=256)
def wanted_gradients(names: tuple[str, ...], of_x: bool, of_weights: tuple[bool, ...]) -> Wanted:
    places = product(range(len(of_weights) // len(names)), names)
    return frozenset([*compress(places, of_weights), *[THE_INPUT] * of_x])


def _backward(
    ctx: Any, saved: Sequence[Tensor], incoming: Sequence[Tensor | None]
) -> list[Tensor | None]:
    site: Site = ctx.site
    call, names, states, _, _, _ = site
    buffer_names, x_shape, flag_versions, _ = ctx.facts
    if flag_versions:
        _check_flags(call, flag_versions)
    needed = ctx.needs_input_grad
    needed_states, needed_weights = needed[2 : 2 + states], needed[2 + states :]
    wanted = wanted_gradients(names, needed[1], needed_weights)
    d_y, *d_final = incoming
    d_weights, d_x, d_initial = call.backward(
        by_direction(
            site.names, saved[len(buffer_names) : len(buffer_names) + len(needed_weights)]
        ),
        # A saved-tensor hook may hand the same values back in another order, or misaligned.
        {
            name: call.kit.dense(buffer, DTYPE_NAMES[buffer.dtype])
            for name, buffer in zip(buffer_names, saved)  # noqa: B905
        },
        None if d_y is None else _as_rows(d_y),
        _in_three_axes(site, d_final),
        wanted,
    )
    d_states: Tensors = (None,) * states
    if True in needed_states:
        pairs = zip(_in_callers_axes(site, d_initial), needed_states, strict=True)
        d_states = [d_state if need else None for d_state, need in pairs]
    # Autograd casts each gradient to its tensor's dtype.
    return [
        d_x if d_x is None or len(x_shape) == 2 else d_x.view(*x_shape),
        *d_states,
        *[own.get(name) for own in d_weights for name in names],
    ]


def _check_flags(call: Routed, versions: list[int]) -> None:
    if _flag_versions(call) != versions:
        raise RuntimeError(
            "mask or resets has been modified by an inplace operation since the layer's call, "
            "and the gradient needs it; give the layer a clone"
        )


def _flag_versions(call: Routed) -> list[int]:
    """Flags may be the caller's own tensors. Autograd would not watch them under a hook."""
    flags = call.timeline.flags
    return [flag._version for own in flags for flag in own.values()] if flags[0] else []


def _as_rows(tensor: Tensor) -> Tensor:
    rank = tensor.dim()
    return tensor if rank == 2 else tensor.flatten(0, 1) if rank == 3 else tensor[None]


def by_direction(names: Sequence[str], weights: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    if len(weights) == len(names):
        return [dict(zip(names, weights))]  # noqa: B905 (a keyword doubles zip's cost)
    starts = range(0, len(weights), len(names))
    return [dict(zip(names, weights[start:], strict=False)) for start in starts]


def _in_three_axes(site: Site, states: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    if len(site.state_axes) == 2:
        return states
    directions, batch = len(site.call.timeline.reverse), site.call.timeline.layout.batch
    return [None if own is None else own.reshape(directions, batch, -1) for own in states]


def _in_callers_axes(site: Site, states: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(site.state_axes) == 2:
        return states
    return [state.resize_(*site.state_axes, state.shape[2]) for state in states]
