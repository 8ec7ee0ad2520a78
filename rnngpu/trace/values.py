"""What a cell's function sees while it is traced."""

from __future__ import annotations

import sys
from math import gcd, inf, log
from numbers import Integral, Real
from types import CodeType, FrameType
from typing import Any, NoReturn

from rnngpu.trace.foreign import Traced
from rnngpu.trace.graph import COMPARISONS, Graph, Node, Weights

MOST_OPERATIONS = 2000  # an op counts once for each gate that it covers


class Reslice(BaseException):
    """The trace must start again with one more granule. The user's `except` cannot stop this."""


class Trace:
    """One run of a cell's function. The first granule is the hidden size."""

    def __init__(self, granules: tuple[int, ...], code: CodeType | None, epsilon: float) -> None:
        self.graph, self.granules = Graph(), granules
        self.code, self.epsilon = code, epsilon
        self.frame: FrameType | None = None  # the function's, which knows where it returned

    def slice_width(self, features: int) -> int:
        """A whole multiple of a granule is cut into those. Anything else is one slice."""
        return gcd(*(size for size in self.granules if features % size == 0)) or features

    def check_size(self, more: int) -> None:
        if len(self.graph) + more > MOST_OPERATIONS:
            raise ValueError(
                f"a step may have {MOST_OPERATIONS} operations, each counted once for every gate "
                "or chunk that it covers, and this one has more"
            )

    def value(self, slices: tuple[Node, ...], is_boolean: bool = False) -> Value:
        self.check_size(0)
        frame = None if self.frame else sys._getframe()
        while frame and frame.f_code is not self.code:
            frame = frame.f_back
        self.frame = self.frame or frame
        return Value(self, slices, is_boolean)

    def constant(self, number: float, features: int) -> Value:
        width = self.slice_width(features)
        self.check_size(features // width)
        node = self.graph.filled(self.graph.const(number), width)
        return self.value((node,) * (features // width))


def matched(what: str, *operands: Any) -> list[Value]:
    """The operands as values of one width. Numbers fit any."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    for operand in operands:
        if isinstance(operand, Matrix):
            operand.refuse()
        if not isinstance(operand, Value | Real) or not values:
            raise TypeError(
                f"{what} takes the cell's own values, with or without numbers, but got "
                f"{type(operand).__name__}; an array must be one of the cell's parameters or inputs"
            )
    first = values[0]
    for value in values:
        if value.trace is not first.trace:
            raise ValueError(f"{what} got a value that was kept from another call of a cell")
        if value.width != first.width:
            raise ValueError(f"{what} got values of widths {first.width} and {value.width}")
    return [
        own if isinstance(own, Value) else first.trace.constant(float(own), first.width)
        for own in operands
    ]


def pointwise(op: str, what: str, *operands: Any) -> Value:
    """`what` is the user's word for it. A comparison gives ones and zeros."""
    values = matched(what, *operands)
    trace, graph = values[0].trace, values[0].trace.graph
    columns = zip(*(value.slices for value in values), strict=True)
    slices = tuple(graph.apply(op, *args) for args in columns)
    if op in COMPARISONS:
        slices = tuple(graph.apply("select", node, graph.one, graph.zero) for node in slices)
    return trace.value(slices, op in COMPARISONS)


def selected(what: str, condition: Value, chosen: Any, otherwise: Any) -> Value:
    values = matched(what, condition, chosen, otherwise)
    graph = condition.trace.graph

    def select(truth: Node, a: Node, b: Node) -> Node:
        if truth.op == "select" and truth.args[1:] == (graph.one, graph.zero):
            return graph.apply("select", truth.args[0], a, b)
        return graph.apply("select", graph.apply("eq", truth, graph.zero), b, a)

    return condition.trace.value(tuple(map(select, *(value.slices for value in values))))


def _operator(op: str, symbol: str, reflected: bool = False) -> Any:
    def method(self: Value, other: Any) -> Value:
        return pointwise(op, symbol, *((other, self) if reflected else (self, other)))

    return method


class Value(Traced):
    """Features of every batch row, as a run of equally wide slices."""

    def __init__(self, trace: Trace, slices: tuple[Node, ...], is_boolean: bool = False) -> None:
        self.trace, self.slices, self.is_boolean = trace, slices, is_boolean
        self.width = len(slices) * slices[0].width
        self.shape = (None, self.width)  # the batch may be of any size

    def __repr__(self) -> str:
        return f"<a cell's value of width {self.width}>"

    def chunk(self, chunks: int, dim: int = -1) -> tuple[Value, ...]:
        """Splits the features into equal parts."""
        if dim not in (-1, 1):
            raise ValueError(f"chunk splits the features, so dim must be -1, got {dim}")
        size, own = _share(self.width, chunks, "features"), self.slices[0].width
        if self.trace.slice_width(size) != own:
            raise Reslice(gcd(self.trace.slice_width(size), own))
        starts = range(0, len(self.slices), size // own)
        parts = (self.slices[start : start + size // own] for start in starts)
        return tuple(self.trace.value(part, self.is_boolean) for part in parts)

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError("a cell's value cannot be indexed; split it with .chunk(n)")

    __add__, __radd__ = _operator("add", "+"), _operator("add", "+", True)
    __sub__, __rsub__ = _operator("sub", "-"), _operator("sub", "-", True)
    __mul__, __rmul__ = _operator("mul", "*"), _operator("mul", "*", True)
    __lt__, __gt__ = _operator("lt", "<"), _operator("lt", ">", True)
    __le__, __ge__ = _operator("le", "<="), _operator("le", ">=", True)
    __rtruediv__ = _operator("div", "/", True)
    __eq__ = _operator("eq", "==")
    __hash__ = object.__hash__

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return ~pointwise("eq", "!=", self, other)

    def __truediv__(self, other: Any) -> Value:
        if isinstance(other, Real) and other:
            return pointwise("mul", "/", self, 1 / float(other))
        return pointwise("div", "/", self, other)

    def __neg__(self) -> Value:
        return pointwise("mul", "-", -1, self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return selected("abs", self < 0, -self, selected("abs", self == 0, 0, self))

    def __pow__(self, exponent: Any) -> Value:
        if isinstance(exponent, Real) and float(exponent).is_integer():
            return self._whole_power(int(float(exponent)))
        if isinstance(exponent, Real) and abs(float(exponent)) == 0.5:
            return pointwise("sqrt" if float(exponent) > 0 else "rsqrt", "**", self)
        _, power = matched("**", self, exponent)
        # At zero the logarithm would turn the gradient into NaN.
        logarithm = pointwise("log", "**", selected("**", self == 0, 1, self))
        at_zero = selected("**", power < 0, inf, power == 0)
        at_zero = selected("**", power == power, at_zero, power)  # passes NaN on
        if isinstance(exponent, Value):
            at_zero = selected("**", power == 1, self, at_zero)
        return selected("**", self == 0, at_zero, pointwise("exp", "**", power * logarithm))

    def __rpow__(self, base: Any) -> Value:
        if isinstance(base, Real) and float(base) > 0:
            return pointwise("exp", "**", self * log(base))
        return matched("**", base, self)[0] ** self

    def _whole_power(self, exponent: int) -> Value:
        if exponent < 0:
            return pointwise("div", "**", 1, self._whole_power(-exponent))
        result = self.trace.constant(1, self.width)
        for digit in f"{exponent:b}":
            result = result * result * self if digit == "1" else result * result
        return result

    def __invert__(self) -> Value:
        return self._logic("~", self, 0, 1)

    def __and__(self, other: Value) -> Value:
        return self._logic("&", other, other, 0)

    def __or__(self, other: Value) -> Value:
        return self._logic("|", other, 1, other)

    def _logic(self, symbol: str, other: Value, if_true: Any, if_false: Any) -> Value:
        if not (self.is_boolean and isinstance(other, Value) and other.is_boolean):
            raise TypeError(f"{symbol} takes comparisons, each in its own parentheses")
        return self.trace.value(selected(symbol, self, if_true, if_false).slices, True)


class Matrix(Traced):
    """A matrix parameter, or some of its rows. One with heads counts as its block-diagonal form."""

    def __init__(self, weights: Weights, shape: tuple[int, ...]) -> None:
        self.weights, self.shape = weights, shape

    def __repr__(self) -> str:
        return f"<the matrix {self.weights.name} of shape {self.shape}>"

    def __getitem__(self, rows: slice) -> Matrix:
        chosen = range(self.weights.rows)[rows] if isinstance(rows, slice) else None
        if not chosen or chosen.step != 1 or len(self.shape) != 2:
            raise TypeError(f"{self} cannot be indexed so: only [out, in] gives a run of its rows")
        first_row = self.weights.first_row + chosen.start
        part = self.weights._replace(first_row=first_row, rows=len(chosen))
        return Matrix(part, (part.rows, part.columns))

    def chunk(self, chunks: int) -> tuple[Matrix, ...]:
        """Splits the rows into equal parts."""
        size = _share(self.weights.rows, chunks, "rows")
        return tuple(self[start : start + size] for start in range(0, self.weights.rows, size))

    def refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"{self} can only be the second argument of rnngpu.ops.linear")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = refuse
    __truediv__ = __rtruediv__ = __neg__ = refuse


def _share(total: int, chunks: Any, what: str) -> int:
    if not isinstance(chunks, Integral) or int(chunks) < 1 or total % int(chunks):
        raise ValueError(f"cannot split {total} {what} into {chunks!r} equal chunks")
    return total // int(chunks)
