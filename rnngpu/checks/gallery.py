"""The gallery's cells and their torch loops, which a checkout has and a wheel has not."""

from __future__ import annotations

import sys
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from rnngpu.checks.reference_steps import Derivative, Floats, Named, State, Totals
from rnngpu.trace.cell import Cell

GALLERY = ("minimal_gated_unit", "light_gru", "coupled_lstm", "slstm")
_EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def has_gallery() -> bool:
    """Its oracle needs torch."""
    return (_EXAMPLES / "gallery_loops.py").is_file() and find_spec("torch") is not None


def gallery_cell(name: str) -> Cell:
    cell: Cell = getattr(example("gallery"), name)
    return cell


@cache
def example(name: str) -> ModuleType:
    spec = spec_from_file_location(f"rnngpu_{name}", _EXAMPLES / f"{name}.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def torch_step(name: str, p: Named, a: Floats, state: State) -> tuple[State, Derivative]:
    """A step for the reference's loop: the cell in plain torch, differentiated by autograd."""
    import torch

    names = [key for key in p if key not in ("weight_ih", "bias_ih", "bias_hh")]
    leaves = [torch.from_numpy(own).requires_grad_() for own in (a, *state, *map(p.get, names))]
    count = 1 + len(state)
    named = dict(zip(names, leaves[count:], strict=True))
    with torch.enable_grad():
        new = getattr(example("gallery_loops"), name)(leaves[0], tuple(leaves[1:count]), named)

    def derivative(d_state: State, d_p: Totals) -> tuple[Floats, State]:
        seeds = list(map(torch.from_numpy, d_state))
        found = [own.numpy() for own in torch.autograd.grad(new, leaves, seeds, retain_graph=True)]
        for key, gradient in zip(names, found[count:], strict=True):
            d_p[key] += gradient
        return found[0], tuple(found[1:count])

    return tuple(own.detach().numpy() for own in new), derivative
