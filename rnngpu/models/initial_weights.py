"""The weights that a recurrent layer starts with."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rnngpu import cells
from rnngpu.arrays import HostArray
from rnngpu.trace.cell import Cell, gate_count, parameter_shapes

INITS = ("uniform", "orthogonal", "identity")


def uniform(shape: tuple[int, ...], width: int, rng: np.random.Generator) -> HostArray:
    """torch's default."""
    return rng.uniform(-(width**-0.5), width**-0.5, shape)


def cell_weights(
    cell: Cell, features: int, hidden: int, init: str, rng: np.random.Generator
) -> dict[str, HostArray]:
    """`init` is for the matrices inside the recurrence, which decide whether gradients last."""
    weights = {"weight_ih": uniform((gate_count(cell) * hidden, features), hidden, rng)}
    for name, shape in parameter_shapes(cell, hidden).items():
        if init == "uniform" or len(shape) == 1:
            weights[name] = uniform(shape, hidden, rng)
        else:
            weights[name] = _gate_by_gate(shape, hidden, init, rng)
    return weights


def set_forget_bias(cell: Cell, weights: dict[str, HostArray], hidden: int, value: float) -> None:
    """The LSTM's forget gate and the GRU's update gate both come second, and keep the state."""
    if not any(replace(cell, options=own.options) == own for own in (cells.lstm, cells.gru)):
        raise ValueError(f"forget_bias is for rnngpu.cells.lstm and gru, but got {cell.name}")
    if "bias_ih" not in weights:
        raise ValueError("forget_bias needs bias=True")
    weights["bias_ih"][hidden : 2 * hidden] = value
    weights["bias_hh"][hidden : 2 * hidden] = 0


def _gate_by_gate(
    shape: tuple[int, ...], hidden: int, init: str, rng: np.random.Generator
) -> HostArray:
    *heads, rows, columns = shape
    gate = columns if heads else hidden
    height = rows if rows % gate else gate
    blocks = [
        np.eye(height, columns) if init == "identity" else _orthogonal(height, columns, rng)
        for _ in range(int(np.prod(shape[:-1])) // height)
    ]
    return np.stack(blocks).reshape(shape)


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> HostArray:
    """The polar factor of a Gaussian matrix, which favours no direction."""
    left, _, right = np.linalg.svd(rng.standard_normal((rows, columns)), full_matrices=False)
    return np.asarray(left @ right)
