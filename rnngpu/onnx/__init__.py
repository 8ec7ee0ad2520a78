"""ONNX's RNN, LSTM and GRU: `OPS` runs them, and `convert` makes layers of them."""

from __future__ import annotations

import typing as _typing

try:
    import onnx as _onnx
except ModuleNotFoundError as error:
    if error.name != "onnx":
        raise
    raise ModuleNotFoundError(
        'rnngpu.onnx needs onnx: pip install "rnngpu[onnx]"', name="onnx"
    ) from error

from rnngpu.onnx.operators import OPS

if _typing.TYPE_CHECKING:
    from os import PathLike

    from torch.nn import Module

__all__ = ["OPS", "convert"]


def convert(model: _onnx.ModelProto | str | PathLike[str]) -> dict[str, Module]:
    """A trainable layer for each RNN, LSTM and GRU node of a model or file, by the node's name.

    Each holds a copy of the node's weights, and is called like torch's layer of its kind, with the
    node's initial states as `hx` and its `sequence_lens` as `lengths`. If some node cannot be
    matched, raises `ValueError` with the reason.
    """
    from rnngpu.onnx.conversion import layers_of  # torch is needed only here

    return layers_of(model)
