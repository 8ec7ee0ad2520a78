"""`RNNCell`, `LSTMCell` and `GRUCell`: a layer over one step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rnngpu.cells import gru, lstm, rnn
from rnngpu.nn import arguments
from rnngpu.nn.composed import Arguments, built_in_name, run_composed, stack_named
from rnngpu.nn.kit import torch_kit
from rnngpu.nn.modes import dynamo_hook, is_differentiated, is_watched, outside_dynamo, refuse
from rnngpu.nn.stack import (
    Prepared,
    read_weights,
    request_of,
    returned_state,
    run_stack,
    stack_of,
    variant_of,
)
from rnngpu.trace.cell import OPTIONAL_BIASES, Cell


class SingleStep(torch.nn.RNNCellBase):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """Returns the next state, as the stock cell does."""
        if not is_dynamo_compiling() and dynamo_hook():
            return outside_dynamo(SingleStep.forward)(self, input, hx)
        if is_dynamo_compiling() or is_watched():
            initial, (y, h, *others) = self._composed(input, hx)
        else:
            prepared = self._prepare(input, hx)
            initial, (y, h, *others) = prepared.initial, run_stack(prepared)
        first = initial[0]
        # The output is h in the call's dtype, which saves a cast and a gradient of zeros.
        if first is None or first.dtype is y.dtype or first.dtype is not h.dtype:
            h = y
        return (h, returned_state(others[0], initial[1], y.dtype)) if others else h

    def __prepare_scriptable__(self) -> NoReturn:
        refuse("TorchScript")

    def _cell(self) -> Cell:
        raise NotImplementedError

    def _cell_name(self) -> str:
        raise NotImplementedError

    def _options_beyond_stock(self) -> list[str]:
        return []

    def _prepare(self, input: Tensor, hx: Any = None) -> Prepared:
        stack = stack_of(self._cell(), self.input_size, self.hidden_size, self._absent(), None, 1)
        self._check_ranks(input, hx)
        weights, dtype = read_weights(self, stack, input, RuntimeError)
        timeline, axes = arguments.full_timeline((1, *input.shape), False, (False,))
        initial = arguments.checked_states(hx, axes, stack.signature.states, input, dtype)
        kit = torch_kit(input.device)
        training = is_differentiated(*weights, input, *initial)
        # Stock cells are plain matrix products, and follow their switch, which is off by default.
        request = request_of(stack, timeline, dtype, "matmul", training)
        return Prepared(stack, kit, timeline, request, input, initial, weights, axes)

    def _composed(self, input: Tensor, hx: Any) -> tuple[Sequence[Tensor | None], Sequence[Tensor]]:
        """The initial states, and the results as operators that torch can see."""
        name = self._cell_name()
        stack = stack_named(name, self.input_size, self.hidden_size, self._absent(), None, 1)
        self._check_ranks(input, hx)
        weights, dtype = read_weights(self, stack, input, RuntimeError)
        axes = tuple(input.shape[:-1])
        initial = arguments.checked_states(hx, axes, stack.signature.states, input, dtype)
        x, *states = [
            own[None] if axes else own[None, None] for own in (input, *initial) if own is not None
        ]
        checked = Arguments(x, states, weights, dtype, {})
        results = run_composed(name, stack, checked, tf32_switch="matmul")
        return initial, [own.squeeze(0 if axes else (0, 1)) for own in results]

    def _absent(self) -> tuple[str, ...]:
        """A stock cell uses each bias that it has, whatever `bias` says."""
        get = self._parameters.get
        if get("bias_ih", True) is not None and get("bias_hh", True) is not None:
            return ()
        return tuple([name for name in OPTIONAL_BIASES if get(name, True) is None])

    def _check_ranks(self, input: Tensor, hx: Any) -> None:
        arguments.check_input(input, (1, 2), self.input_size, ValueError)
        if hx is None:
            return
        for state in hx if isinstance(hx, (tuple, list)) else (hx,):
            if isinstance(state, Tensor) and state.dim() not in (1, 2):
                raise ValueError(f"hx must have 1 or 2 dimensions, got shape {tuple(state.shape)}")


class RNNCell(SingleStep, torch.nn.RNNCell):
    """`torch.nn.RNNCell`, which also takes `nonlinearity="sigmoid"`."""

    def _cell(self) -> Cell:
        try:
            return variant_of(rnn, "nonlinearity", self.nonlinearity)
        except ValueError as error:
            raise RuntimeError(str(error)) from None

    def _cell_name(self) -> str:
        return built_in_name("rnn", (("nonlinearity", self.nonlinearity),))

    def _options_beyond_stock(self) -> list[str]:
        return ["nonlinearity='sigmoid'"] if self.nonlinearity == "sigmoid" else []


class LSTMCell(SingleStep, torch.nn.LSTMCell):
    """`torch.nn.LSTMCell`."""

    def _cell(self) -> Cell:
        return lstm

    def _cell_name(self) -> str:
        return built_in_name("lstm")


class GRUCell(SingleStep, torch.nn.GRUCell):
    """`torch.nn.GRUCell`."""

    def _cell(self) -> Cell:
        return gru

    def _cell_name(self) -> str:
        return built_in_name("gru")
