"""The gallery's cells and their torch loops, which a checkout has and a wheel has not."""

from __future__ import annotations

import sys
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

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
