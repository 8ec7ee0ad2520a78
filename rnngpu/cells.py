"""The built-in cells: `rnn`, `lstm` and `gru`. `cell.variant(...)` gives the other forms.

Each takes `x` without its bias, since a layer norm comes between the two.
"""

from typing import Any

from rnngpu.ops import RandomMask, layer_norm, lerp, linear, relu, sigmoid, tanh
from rnngpu.trace.cell import Cell, Shapes, cell, check_probability, member_of
from rnngpu.trace.values import Value

__all__ = ["gru", "lstm", "rnn"]

_State = tuple[Value, ...]
_NONLINEARITIES = {"tanh": tanh, "relu": relu, "sigmoid": sigmoid}


def _rnn(
    nonlinearity: str = "tanh",
    layer_norm: bool = False,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
) -> Cell:
    if nonlinearity not in _NONLINEARITIES:
        raise ValueError(f"nonlinearity is {nonlinearity!r}; choose from {list(_NONLINEARITIES)}")
    form = _Form(1, layer_norm, recurrent_dropout, zoneout)

    @cell(1, 1, lambda H: form.shapes(H, H), **form.declarations(lambda H: (H,)))
    def rnn(x: Value, state: _State, p: Any) -> tuple[Value, _State]:
        u = form.normed(linear(form.dropped(state[0], p), p.weight_hh), p, "gain_hh")
        a = form.normed(x, p, "gain_ih") + (p.bias_ih + p.bias_hh)
        return form.zoned(state, (_NONLINEARITIES[nonlinearity](a + u),), p)

    return rnn


def _lstm(
    proj_size: int = 0,
    peephole: bool = False,
    layer_norm: bool = False,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
) -> Cell:
    if not isinstance(proj_size, int):
        raise TypeError(f"proj_size must be an int, got {type(proj_size).__name__}")
    if proj_size < 0:
        raise ValueError(f"proj_size is {proj_size}, but must be positive, or 0 for no projection")
    _check_switch("peephole", peephole)
    form = _Form(4, layer_norm, recurrent_dropout, zoneout)

    def widths(H: int) -> tuple[int, int]:
        if proj_size >= H:
            raise ValueError(f"proj_size is {proj_size}, but must be below the hidden size {H}")
        return proj_size or H, H

    def shapes(H: int) -> Shapes:
        own: Shapes = {"weight_hr": (proj_size, H)} if proj_size else {}
        own |= {"weight_ch": (3 * H,)} if peephole else {}
        of_c: Shapes = {"gain_c": (H,), "bias_c": (H,)} if layer_norm else {}
        return form.shapes(H, widths(H)[0], own) | of_c

    @cell(4, widths, shapes, **form.declarations(widths, gain_c=1.0, bias_c=0.0))
    def lstm(x: Value, state: _State, p: Any) -> tuple[Value, _State]:
        h, c = state
        u = form.normed(linear(form.dropped(h, p), p.weight_hh), p, "gain_hh")
        i, f, g, o = (form.normed(x, p, "gain_ih") + (p.bias_ih + p.bias_hh) + u).chunk(4)
        if peephole:
            p_i, p_f, p_o = p.weight_ch.chunk(3)
            i, f = i + p_i * c, f + p_f * c
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        if peephole:
            o = o + p_o * c
        h = sigmoid(o) * tanh(form.normed(c, p, "gain_c") + p.bias_c if layer_norm else c)
        return form.zoned(state, (linear(h, p.weight_hr) if proj_size else h, c), p)

    return lstm


def _gru(
    reset_after: bool = True,
    layer_norm: bool = False,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
) -> Cell:
    _check_switch("reset_after", reset_after)
    form = _Form(3, layer_norm, recurrent_dropout, zoneout)

    @cell(3, 1, lambda H: form.shapes(H, H), **form.declarations(lambda H: (H,)))
    def gru(x: Value, state: _State, p: Any) -> tuple[Value, _State]:
        (h,) = state
        x, dropped = form.normed(x, p, "gain_ih"), form.dropped(h, p)
        a_r, a_z, a_n = (x + (p.bias_ih + p.bias_hh)).chunk(3)
        if reset_after:
            u_r, u_z, u_n = form.normed(linear(dropped, p.weight_hh), p, "gain_hh").chunk(3)
            r = sigmoid(a_r + u_r)
            n = tanh((x + p.bias_ih).chunk(3)[2] + r * (u_n + p.bias_hh.chunk(3)[2]))
        else:
            g_r, g_z, g_n = p.gain_hh.chunk(3) if layer_norm else (1, 1, 1)
            u_r, u_z = form.normed(linear(dropped, p.weight_hh[: 2 * h.width]), p).chunk(2)
            r, u_z = sigmoid(a_r + g_r * u_r), g_z * u_z
            n = tanh(a_n + g_n * form.normed(linear(r * dropped, p.weight_hh[2 * h.width :]), p))
        return form.zoned(state, (lerp(n, h, sigmoid(a_z + u_z)),), p)

    return gru


class _Form:
    """The options that all three cells share."""

    def __init__(self, gates: int, normalises: bool, dropout: float, zoneout: float) -> None:
        _check_switch("layer_norm", normalises)
        check_probability("recurrent_dropout", dropout)
        check_probability("zoneout", zoneout)
        self.gates, self.normalises = gates, normalises
        self.dropout, self.zoneout = dropout, zoneout

    def shapes(self, H: int, recurrent: int, own: Shapes | None = None) -> Shapes:
        rows = self.gates * H
        stock = {"weight_hh": (rows, recurrent), "bias_ih": (rows,), "bias_hh": (rows,)}
        gains = {"gain_ih": (rows,), "gain_hh": (rows,)} if self.normalises else {}
        return {**stock, **(own or {}), **gains}

    def declarations(self, widths: Any, **norm_starts: float) -> dict[str, Any]:
        def dropout_masks(H: int) -> dict[str, RandomMask]:
            return {"dropout": RandomMask(widths(H)[0], self.dropout, scaled=True)}

        def zoneout_masks(H: int) -> dict[str, RandomMask]:
            return {f"zoneout{k}": RandomMask(own, self.zoneout) for k, own in enumerate(widths(H))}

        starts = {"gain_ih": 1.0, "gain_hh": 1.0, **norm_starts}
        return {
            "input_bias": False,
            "initialisers": starts if self.normalises else None,
            "sequence_inputs": dropout_masks if self.dropout else None,
            "step_inputs": zoneout_masks if self.zoneout else None,
        }

    def normed(self, value: Value, p: Any, gain: str | None = None) -> Value:
        if not self.normalises:
            return value
        return layer_norm(value, weight=getattr(p, gain) if gain else None)

    def dropped(self, h: Value, p: Any) -> Value:
        return h * p.dropout if self.dropout else h

    def zoned(self, old: _State, new: _State, p: Any) -> tuple[Value, _State]:
        """The output and the state. Where a mask is 0, the old value stays."""
        if self.zoneout:
            masks = (getattr(p, f"zoneout{k}") for k in range(len(old)))
            new = tuple(map(lerp, old, new, masks))
        return new[0], new


def _check_switch(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")


rnn, lstm, gru = (member_of(family, {}) for family in (_rnn, _lstm, _gru))
