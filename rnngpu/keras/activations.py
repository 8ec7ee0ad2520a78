"""Recognises Keras's activations by identity, since a user's function may have any name."""

from __future__ import annotations

from typing import Any

import keras

from rnngpu.imported.activations import Activation

_FUNCTIONS = {
    "celu": Activation("elu", (1.0,)),
    "elu": Activation("elu", (1.0,)),
    "exponential": Activation("exp"),
    "hard_shrink": Activation("hard_shrink", (0.5,)),
    "hard_sigmoid": Activation("hard_sigmoid", (1 / 6, 0.5)),
    "hard_silu": Activation("hard_silu"),
    "hard_tanh": Activation("between", (-1.0, 1.0)),
    "leaky_relu": Activation("leaky_relu", (0.2,)),
    "linear": Activation("identity"),
    "log_sigmoid": Activation("log_sigmoid"),
    "mish": Activation("mish"),
    "relu": Activation("relu"),
    "relu6": Activation("between", (0.0, 6.0)),
    "selu": Activation("scaled_elu", (1.6732632423543772, 1.0507009873554805)),
    "sigmoid": Activation("sigmoid"),
    "silu": Activation("silu"),
    "soft_shrink": Activation("soft_shrink", (0.5,)),
    "softplus": Activation("softplus"),
    "softsign": Activation("softsign"),
    "sparse_plus": Activation("sparse_plus"),
    "sparse_sigmoid": Activation("hard_sigmoid", (0.5, 0.5)),
    "squareplus": Activation("squareplus", (4.0,)),
    "tanh": Activation("tanh"),
    "tanh_shrink": Activation("tanh_shrink"),
}
_REFUSED = {
    "gelu": "needs the error function, which rnngpu.ops lacks",
    **dict.fromkeys(("glu", "log_softmax", "softmax", "sparsemax"), "does not act unit by unit"),
}


def activation_of(cell: Any, argument: str) -> Activation:
    function = getattr(cell, argument)
    if type(function) is keras.layers.LeakyReLU:
        return Activation("leaky_relu", (float(function.negative_slope),))
    if type(function) is keras.layers.ELU:
        return Activation("elu", (float(function.alpha),))
    name = getattr(function, "__name__", type(function).__name__)
    if getattr(keras.activations, name, None) is not function:
        reason = "is not a function of keras.activations"
    elif name in _FUNCTIONS:
        return _FUNCTIONS[name]
    else:
        reason = _REFUSED.get(name, "is not known to rnngpu")
    raise ValueError(f"its {argument}, {name}, {reason}")
