"""Decides what each stage reads, writes and hands on, when no register outlives a product."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from rnngpu.trace.graph import Node
from rnngpu.trace.program import Program, Store

_REREAD = ("vector", "flag", "const")


class Stage(NamedTuple):
    read: tuple[Node, ...]  # loads, vectors, flags and constants
    recalled: tuple[Node, ...]  # what an earlier stage left in scratch memory
    computed: tuple[Node, ...]
    kept: tuple[Node, ...]  # what it leaves there
    stores: tuple[Store, ...]
    sums: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Staging:
    stages: tuple[Stage, ...]
    carried: tuple[Node, ...]
    widths: tuple[int, ...]  # the units that each phase must cover


@lru_cache(maxsize=1024)
def staging_of(program: Program, packed: bool) -> Staging:
    """A buffer's columns are loaded once, by the first stage that needs them."""
    # The opening phase runs only once, so a step with no product still needs a second stage.
    computed = program.stages if program.products else (*program.stages, ())
    count = len(computed)
    home = dict(program.stage_of)
    sums = list(dict.fromkeys(node for _, node in program.sums))
    uses = [{arg for node in stage for arg in node.args} for stage in computed]
    for used, product in zip(uses, program.products, strict=False):
        used.update(product.operands)
    uses[-1].update(program.next_states)
    if packed:  # a sequence that has no row holds its state
        uses[-1].update(program.states)
    for node in (*sums, *(node for _, node in program.stores if node.op == "load")):
        uses[home[node]].add(node)
    for node in program.loads:
        home[node] = min(index for index in range(count) if node in uses[index])

    loaded_in = {node.ref: home[node] for node in program.loads}
    stores: list[list[Store]] = [[] for _ in range(count)]
    for store in program.stores:
        index = max(home[store.node], loaded_in.get(store.slot, 0))
        stores[index].append(store)
        uses[index].add(store.node)

    ordered = [sorted(used, key=lambda node: node.number) for used in uses]
    recalled = [
        tuple(node for node in used if node.op not in _REREAD and home[node] < index)
        for index, used in enumerate(ordered)
    ]
    carried = tuple(dict.fromkeys(node for nodes in recalled for node in nodes))
    stages = tuple(
        Stage(
            read=tuple(
                node
                for node in ordered[index]
                if node.op in _REREAD or (node.op == "load" and home[node] == index)
            ),
            recalled=recalled[index],
            computed=computed[index],
            kept=tuple(node for node in carried if home[node] == index),
            stores=tuple(stores[index]),
            sums=tuple(node for node in sums if home[node] == index),
        )
        for index in range(count)
    )
    widths = [
        max(node.width for node in (*used, *stage.kept))
        for used, stage in zip(ordered, stages, strict=True)
    ]
    # The first phase clears the sums, and the last one opens the next step.
    widths[0] = max(node.width for node in program.stage_of)
    widths[-1] = max(widths[0], widths[-1])
    return Staging(stages, carried, tuple(widths))
