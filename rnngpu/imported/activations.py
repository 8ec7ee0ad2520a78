"""The activations of ONNX and Keras in `rnngpu.ops`. At a corner the gradient is torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rnngpu import ops
from rnngpu.ops import where
from rnngpu.trace.values import Value


class Activation(NamedTuple):
    """A key of the table below and its constants, so that it can be compared and pickled."""

    name: str
    constants: tuple[float, ...] = ()

    def __call__(self, x: Value) -> Value:
        return _FUNCTIONS[self.name](x, *self.constants)


SIGMOID, TANH, RELU = Activation("sigmoid"), Activation("tanh"), Activation("relu")


def _between(x: Value, low: float, high: float) -> Value:
    """Unlike `clamp`, it has no gradient at either end."""
    return where(x <= low, low, where(x >= high, high, x))


def _elu(x: Value, alpha: float) -> Value:
    # A large x must not reach the exponential, whose infinity would make the gradient NaN.
    return where(x > 0, x, alpha * (ops.exp(where(x > 0, 0, x)) - 1))


def _hard_silu(x: Value) -> Value:
    return where(x >= 3, x, where(x <= -3, 0, x * (x + 3) / 6))


def _sparse_plus(x: Value) -> Value:
    return where(x >= 1, x, (_between(x, -1, 1) + 1) ** 2 / 4)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "affine": lambda x, slope, offset: slope * x + offset,
    "between": _between,
    "elu": _elu,
    "exp": ops.exp,
    "hard_shrink": lambda x, margin: where(abs(x) <= margin, 0, x),
    "hard_sigmoid": lambda x, slope, offset: _between(slope * x + offset, 0, 1),
    "hard_silu": _hard_silu,
    "identity": lambda x: x,
    "leaky_relu": lambda x, slope: where(x > 0, x, slope * x),
    "log_sigmoid": ops.logsigmoid,
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "relu": ops.relu,
    "scaled_elu": lambda x, alpha, scale: scale * _elu(x, alpha),
    "scaled_tanh": lambda x, outer, inner: outer * ops.tanh(inner * x),
    "sigmoid": ops.sigmoid,
    "silu": ops.silu,
    "soft_shrink": lambda x, margin: x - ops.clamp(x, -margin, margin),
    "softplus": ops.softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "sparse_plus": _sparse_plus,
    "squareplus": lambda x, b: (x + ops.sqrt(x * x + b)) / 2,
    "tanh": ops.tanh,
    "tanh_shrink": lambda x: x - ops.tanh(x),
    "thresholded_relu": lambda x, threshold: where(x <= threshold, 0, x),
}
