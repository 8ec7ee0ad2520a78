"""How a graph names a layer: as JSON, which is all that caches and saved programs see of it.

A built-in cell goes by its name and options, which every later release must go on reading. Any
other cell goes by a digest of its equations, so two cells share a name only if they are the same.
"""

from __future__ import annotations

import json
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple

from rnngpu import cells
from rnngpu.signature import Signature, signature_of
from rnngpu.trace.cell import OPTIONAL_BIASES, Cell, definition_of
from rnngpu.trace.graph import ancestors
from rnngpu.trace.step import Form, trace_step

# Never emptied, since a graph may outlive the module that it was made from.
_BY_DIGEST: dict[str, Cell] = {}


class Settings(NamedTuple):
    """All that decides one layer's results, besides its tensors. A new field needs a default."""

    cell: Cell
    hidden_size: int
    absent: tuple[str, ...] = ()  # the biases that it lacks, and the masks that are not drawn
    reverse: tuple[bool, ...] = (False,)  # for each direction
    batch_first: bool = False
    all_states: bool = False
    tf32_switch: str = "rnn"
    recompute: int = False

    @property
    def signature(self) -> Signature:
        return signature_of(self.cell, self.hidden_size)

    @property
    def weight_names(self) -> list[str]:
        """Of one direction."""
        names = ("weight_ih", *self.signature.parameters)
        return [name for name in names if name not in self.absent]

    @property
    def input_names(self) -> list[str]:
        names = (*self.signature.given, *self.signature.masks)
        return [name for name in names if name not in self.absent]


@lru_cache(maxsize=256)
def name_of(cell: Cell, hidden: int) -> str:
    """From now on, this process knows the cell by that name."""
    if cell.options and cell.name in cells.__all__:  # only a built-in cell has options
        return name_of_built_in(cell)
    digest = _digest(cell, hidden)
    _BY_DIGEST.setdefault(digest, cell)
    return json.dumps({"name": cell.name, "digest": digest})


def name_of_built_in(cell: Cell) -> str:
    defaults = getattr(cells, cell.name).options
    changed = {name: own for name, own in cell.options if (name, own) not in defaults}
    return json.dumps({"name": cell.name, "options": changed}, default=float)


@lru_cache(maxsize=256)
def cell_named(name: str) -> Cell:
    return _cell_of(json.loads(name))


def described(name: str, **settings: Any) -> str:
    return json.dumps({"cell": json.loads(name), **settings})


@lru_cache(maxsize=1024)
def settings_of(layer: str) -> Settings:
    try:
        fields = json.loads(layer)
        fields = {k: tuple(own) if isinstance(own, list) else own for k, own in fields.items()}
        return Settings(**{**fields, "cell": _cell_of(fields["cell"])})
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"this release of rnngpu cannot read the layer {layer}: {error}"
        ) from error


def _cell_of(fields: dict[str, Any]) -> Cell:
    if "digest" not in fields:
        base: Cell = getattr(cells, fields["name"])
        return base.variant(**fields["options"])
    if fields["digest"] not in _BY_DIGEST:
        raise RuntimeError(
            f"the graph uses the cell {fields['name']}, which this process has not met; first make "
            "an rnngpu.nn.Recurrent of it, with the same equations and hidden size"
        )
    return _BY_DIGEST[fields["digest"]]


def _digest(cell: Cell, hidden: int) -> str:
    """Of the step as it is traced, so that whatever its function reads from outside counts too."""
    signature, own = signature_of(cell, hidden), definition_of(cell)
    facts: list[Any] = [hidden, own.gates, signature]
    bare = frozenset((*OPTIONAL_BIASES, *signature.masks))
    for absent, is_double in ((frozenset[str](), False), (bare, False), (frozenset[str](), True)):
        step = trace_step(Form(cell, hidden, absent), is_double)
        roots = [*step.outputs, *step.next_states]
        facts += [[node.number for node in roots], step.assemblies]
        facts += [(node, [arg.number for arg in node.args]) for node in ancestors(roots)]
    return sha256(repr(facts).encode()).hexdigest()[:32]
