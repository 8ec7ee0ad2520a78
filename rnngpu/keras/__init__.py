"""`convert` turns a recurrent layer of Keras 3 into a torch module."""

from __future__ import annotations

import typing as _typing

if _typing.TYPE_CHECKING:
    from torch.nn import Module

__all__ = ["convert"]


def convert(layer: _typing.Any) -> Module:
    """A trainable copy of a built `SimpleRNN`, `LSTM`, `GRU` or `Bidirectional`, in eval mode.

    It is called as `module(sequences, initial_state=None, mask=None)`, and returns what the Keras
    layer returns. If the layer cannot be matched, raises `ValueError` with the reason.
    """
    from rnngpu.keras.conversion import module_of  # a pickled module loads without Keras

    return module_of(layer)
