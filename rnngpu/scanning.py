"""One layer on NumPy or CuPy arrays, without torch: `scan` and `scan_vjp`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rnngpu.arrays import Array
from rnngpu.engine import THE_INPUT
from rnngpu.layer import Call, request_for
from rnngpu.scan_arguments import Arguments, checked_arguments, checked_array, checked_state
from rnngpu.trace.cell import Cell

State = tuple[Array, ...]
Gradients = tuple[dict[str, Array], Array, State]


def scan(
    cell: Cell,
    params: Mapping[str, Array],
    x: Array,
    state: Sequence[Array] | None = None,
    lengths: Any = None,
    reverse: bool = False,
    *,
    mask: Any = None,
    resets: Any = None,
) -> tuple[Array, State]:
    """Runs `cell` over `x`, of shape `[T, B, I]`, and gives the outputs and the final state.

    `params` holds `weight_ih`, `weight_hh`, for a projected LSTM `weight_hr`, and optionally
    `bias_ih` and `bias_hh`, all shaped as in torch. `state` is a tuple of `[B, H]` arrays, zero by
    default. These arrays share `x`'s library, device and dtype, and so do the results.

    Past `lengths` (`[B]` integers) and where `mask` (`[T, B]` booleans) is false, the output is
    zero and the state is held. Where `resets` (`[T, B]` booleans) is true, the state is zeroed
    before the step. `reverse` runs from the last step to the first.
    """
    arguments = checked_arguments(cell, params, x, state, lengths, reverse, mask, resets)
    y, final, _ = _run(arguments, training=False)
    return y, final


def scan_vjp(
    cell: Cell,
    params: Mapping[str, Array],
    x: Array,
    state: Sequence[Array] | None = None,
    lengths: Any = None,
    reverse: bool = False,
    *,
    mask: Any = None,
    resets: Any = None,
) -> tuple[Array, State, Callable[..., Gradients]]:
    """Like `scan`, and also gives `backward(d_y, d_final_state) -> (d_params, d_x, d_state)`.

    Either argument of `backward`, or any item of the second, may be None for zeros. It can be
    called any number of times. It reads `x`, `params`, `mask` and `resets` again, so change them
    in place only after its last call.
    """
    arguments = checked_arguments(cell, params, x, state, lengths, reverse, mask, resets)
    y, final, pull_back = _run(arguments, training=True)
    kit, dtype, y_shape = arguments.kit, arguments.dtype, y.shape

    def backward(
        d_y: Array | None = None, d_final_state: Sequence[Array | None] | None = None
    ) -> Gradients:
        if d_y is not None:
            checked_array("d_y", d_y, kit, dtype, y_shape)
        d_final = checked_state("d_final_state", d_final_state, kit, dtype, arguments.state_shapes)
        with kit.current():
            return pull_back(d_y, d_final)

    return y, final, backward


def _run(arguments: Arguments, training: bool) -> tuple[Array, State, Callable[..., Gradients]]:
    cell, hidden, kit, dtype, tf32, params, x, initial, _, timeline = arguments
    steps, batch, features = x.shape
    if steps * batch == 0:
        return _run_empty(arguments)

    def stacked(states: Sequence[Array | None]) -> list[Array | None]:
        return [None if state is None else state[None] for state in states]

    def unstacked(states: State) -> State:
        return tuple(kit.dense(state[0], dtype) for state in states)

    def pull_back(d_y: Array | None, d_final: Sequence[Array | None]) -> Gradients:
        d_y = None if d_y is None else d_y.reshape(steps * batch, -1)
        d_params, d_x, d_initial = call.backward(
            [params], saved, d_y, stacked(d_final), {THE_INPUT, *params}
        )
        assert d_x is not None
        ordered = {name: d_params[0][name] for name in params}
        return ordered, d_x.reshape(steps, batch, features), unstacked(d_initial)

    absent = frozenset({"bias_ih", "bias_hh"} - params.keys())
    request = request_for(cell, features, hidden, absent, timeline, dtype, tf32, training)
    with kit.current():
        call = Call.prepare(request, kit, timeline)
        y, final, saved = call.forward([params], x.reshape(-1, features), stacked(initial))
        return y.reshape(steps, batch, -1), unstacked(final), pull_back


def _run_empty(arguments: Arguments) -> tuple[Array, State, Callable[..., Gradients]]:
    """Without a token, the state and its gradient pass straight through."""
    kit, dtype, shapes = arguments.kit, arguments.dtype, arguments.state_shapes

    def copied(states: Sequence[Array | None]) -> State:
        return tuple(
            kit.zeros(shape, dtype) if state is None else state.copy()
            for state, shape in zip(states, shapes, strict=True)
        )

    def pull_back(d_y: Array | None, d_final: Sequence[Array | None]) -> Gradients:
        d_params = {name: kit.zeros(own.shape, dtype) for name, own in arguments.params.items()}
        return d_params, kit.zeros(arguments.x.shape, dtype), copied(d_final)

    with kit.current():
        y = kit.zeros((*arguments.x.shape[:2], shapes[0][1]), dtype)
        return y, copied(arguments.initial), pull_back
