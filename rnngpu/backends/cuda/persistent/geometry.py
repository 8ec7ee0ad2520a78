"""How a program is laid over a team of blocks: every constant that the persistent kernel reads.

The words are those of `seat.cuh`, `resident.cuh` and `exchange.cuh`.
"""

from __future__ import annotations

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from rnngpu.dtypes import ITEM_BYTES, is_narrow
from rnngpu.trace.bounds import bounded_nodes
from rnngpu.trace.program import Product, Program

SLAB_OUTPUTS = 32
CHUNK_BYTES = 64
FRAGMENT_BYTES = SLAB_OUTPUTS * CHUNK_BYTES
FRAGMENT_REGISTERS = FRAGMENT_BYTES // (32 * 4)
PACKET_BYTES = 16
SPANS = (1, 2, 4, 8)
MOST_POLLS_AT_ONCE = 12
STAGING_REGISTERS = 20  # for weights on their way from shared memory, if there are any
MOST_SUMS = 32  # registers of a lane that accumulate at one time


class Tiling(NamedTuple):
    """The planner's free choices."""

    scope: str
    peers: int
    rows: int
    warps: int


class Encoding(NamedTuple):
    """How one product's operand travels, and how the tensor cores see it."""

    scatters: bool
    format: str  # a struct of formats.cuh
    scaling: str  # a member of its enum Scaling

    @property
    def item_bytes(self) -> int:
        return 2 if self.format in ("Halves", "BFloats") else 4


class ProductShape(NamedTuple):
    encoding: Encoding
    outputs: int  # that a block computes
    own_outputs: int  # that it owns
    input_bytes: int  # of a row of the operand that a block multiplies
    m_warps: int
    k_warps: int
    slabs: int
    chunks: int
    slabs_at_once: int
    sources: int
    poll_groups: int
    polls: int  # packets that a thread of a grid waits for
    held: int = 0  # of a warp's fragments, those in registers

    @property
    def fragments(self) -> int:
        return self.slabs * self.chunks

    @property
    def active_warps(self) -> int:
        return self.m_warps * self.k_warps

    @property
    def poll_rounds(self) -> int:
        return ceil_div(self.polls, MOST_POLLS_AT_ONCE)

    @property
    def operand_stride(self) -> int:
        """16 more than a multiple of 32, so that rows q and q + 4 meet in no bank."""
        return self.k_warps * self.chunks * CHUNK_BYTES + 16

    @property
    def result_stride(self) -> int:
        """32 more than a multiple of 64, so that four neighbouring rows meet in no bank."""
        return self.own_outputs * 4 | 32

    @property
    def shared_weight_bytes(self) -> int:
        return self.active_warps * (self.fragments - self.held) * FRAGMENT_BYTES


class Geometry(NamedTuple):
    tiling: Tiling
    span: int
    row_threads: int
    shapes: tuple[ProductShape, ...]
    plain_barrier: bool = False  # a cluster meets at its own barrier, and not on mbarriers

    @property
    def threads(self) -> int:
        return 32 * self.tiling.warps

    def regions(self) -> dict[tuple[str, int], int]:
        """The bytes of each product's parts of shared memory, in order: the operands come first."""
        scope, _, rows, warps = self.tiling
        sizes: dict[str, list[int]] = {}
        for shape in self.shapes:
            scatters, twice = shape.encoding.scatters, scope == "cluster"
            for name, size in (
                ("OPERAND", (1 + (twice and not scatters)) * rows * shape.operand_stride),
                (
                    "RESULTS",
                    (1 + (twice and scatters)) * shape.sources * rows * shape.result_stride,
                ),
                ("WEIGHTS", shape.shared_weight_bytes),
                ("SCALES", round_up(4 * (rows + max(rows, warps)), PACKET_BYTES)),
                ("BARRIERS", 16),
            ):
                sizes.setdefault(name, []).append(size)
        return {(name, k): size for name, each in sizes.items() for k, size in enumerate(each)}

    @property
    def shared_bytes(self) -> int:
        return sum(self.regions().values())

    def received_bytes(self, shape: ProductShape) -> int:
        """What a block takes in for one product, its own share included."""
        _, peers, rows, _ = self.tiling
        if shape.encoding.scatters:
            return peers * shape.k_warps * rows * shape.own_outputs * 4
        return rows * shape.input_bytes

    def inbox_bytes(self, shape: ProductShape) -> int:
        """Of one of a team's two inboxes in global memory."""
        if self.tiling.scope != "grid":
            return 0
        return self.received_bytes(shape) * (self.tiling.peers if shape.encoding.scatters else 1)

    @property
    def team_inbox_bytes(self) -> int:
        return 2 * sum(map(self.inbox_bytes, self.shapes))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def units_of(width: int, peers: int) -> int:
    return round_up(ceil_div(width, peers), 8)


def widths_of(program: Program) -> set[int]:
    ends = (nodes[0] for one in program.all_products for nodes in (one.operands, one.results))
    return {node.width for node in (*ends, *program.states, *program.loads)}


def register_limit(warps: int) -> int:
    """A quarter of the 64K registers serves each fourth warp, in units of 8 a thread."""
    return min(255, 512 // ceil_div(warps, 4) // 8 * 8)


@lru_cache(maxsize=256)
def encodings(program: Program, dtype: str, tf32: bool, alone: bool) -> tuple[Encoding, ...]:
    """For each product, whichever of gathering and scattering moves fewer bytes."""
    bounded = bounded_nodes(program)

    def encoding(product: Product) -> Encoding:
        if is_narrow(dtype):
            gather = local = Encoding(False, "Halves" if dtype == "float16" else "BFloats", "none")
        else:
            # A scale for each step needs the largest of the row, which only its owner can know.
            local = Encoding(False, "Halves" if tf32 else "HalfPairs", "each_step")
            if bounded.keys() >= {*product.operands}:
                gather = local = local._replace(scaling="from_initial")
            elif tf32:
                gather = Encoding(False, "Tf32", "none")
            else:
                return local._replace(scatters=not alone)
        if alone:
            return local
        gathered = gather.item_bytes * sum(node.width for node in product.operands)
        scattered = 4 * sum(node.width for node in product.results)
        smaller_weights = local.item_bytes < gather.item_bytes
        if scattered < gathered or (scattered == gathered and smaller_weights):
            return local._replace(scatters=True)
        return gather

    return tuple(map(encoding, program.all_products))


def lay_out(program: Program, dtype: str, tf32: bool, tiling: Tiling) -> Geometry | None:
    """None if the block has too few threads for the tile. Shared memory is not yet judged."""
    units = units_of(max(widths_of(program)), tiling.peers)
    for span in SPANS:
        needed = ceil_div(units, span)
        row_threads = round_up(needed, 32) if needed > 16 else 1 << (needed - 1).bit_length()
        if row_threads * tiling.rows <= 32 * tiling.warps:
            break
    else:
        return None
    shapes = [
        _shape(product, encoding, tiling)
        for product, encoding in zip(
            program.all_products, encodings(program, dtype, tf32, tiling.peers == 1), strict=True
        )
    ]
    spare = register_limit(tiling.warps) - _other_registers(program, dtype, tiling, span, shapes)
    if spare < 0:
        return None
    room = spare // FRAGMENT_REGISTERS
    fragments = sum(shape.fragments for shape in shapes)
    if fragments * FRAGMENT_REGISTERS <= spare + STAGING_REGISTERS:
        room = fragments
    for index, shape in enumerate(shapes):
        shapes[index] = shape._replace(held=min(room, shape.fragments))
        room -= shapes[index].held
    return Geometry(tiling, span, row_threads, tuple(shapes))


def _shape(product: Product, encoding: Encoding, tiling: Tiling) -> ProductShape:
    scope, peers, rows, warps = tiling
    scatters, row_tiles = encoding.scatters, ceil_div(rows, 8)
    own_outputs = len(product.results) * units_of(product.results[0].width, peers)
    own_inputs = len(product.operands) * units_of(product.operands[0].width, peers)
    outputs = own_outputs * (peers if scatters else 1)
    input_bytes = own_inputs * (1 if scatters else peers) * encoding.item_bytes
    all_slabs, all_chunks = ceil_div(outputs, SLAB_OUTPUTS), ceil_div(input_bytes, CHUNK_BYTES)

    def split(m_warps: int, k_warps: int) -> tuple[int, int, int, int, int]:
        slabs, chunks = ceil_div(all_slabs, m_warps), ceil_div(all_chunks, k_warps)
        at_once = max(n for n in (1, 2, 4) if slabs % n == 0 and n * row_tiles * 8 <= MOST_SUMS)
        return ceil_div(all_slabs, slabs), ceil_div(all_chunks, chunks), slabs, chunks, at_once

    def cycles(choice: tuple[int, int, int, int, int]) -> float:
        m_warps, k_warps, slabs, chunks, at_once = choice
        fragment_work = slabs * chunks * warps * (8 + 4 * row_tiles)
        operand_loads = m_warps * k_warps * slabs // at_once * chunks * row_tiles * 4
        result_traffic = k_warps * (rows * outputs / (2 if scatters else 16) + 8)
        return fragment_work + operand_loads + result_traffic

    choices = {
        split(m_warps, k_warps)
        for k_warps in range(1, warps + 1)
        for m_warps in (warps // k_warps,)
    }
    m_warps, k_warps, slabs, chunks, at_once = min(sorted(choices), key=cycles)

    threads, senders = 32 * warps, k_warps * (peers if scatters else 1)
    sources, poll_groups, polls = senders, gcd(rows, warps), 0
    if scope == "grid" and scatters:
        sources = max(1, min(8, senders, threads // (rows * own_outputs // 4)))
        polls = ceil_div(senders, sources)
    elif scope == "grid":
        polls = rows // poll_groups * ceil_div(input_bytes // PACKET_BYTES, threads // poll_groups)
    return ProductShape(
        encoding,
        outputs,
        own_outputs,
        input_bytes,
        m_warps,
        k_warps,
        slabs,
        chunks,
        at_once,
        sources,
        poll_groups,
        polls,
    )


def _other_registers(
    program: Program, dtype: str, tiling: Tiling, span: int, shapes: list[ProductShape]
) -> int:
    """An upper estimate of the registers that a thread needs besides the weights."""
    aligned = gcd(span, *widths_of(program))
    packing = 2 if ITEM_BYTES[dtype] == 2 and aligned > 1 else 1
    sums = len({node for _, node in program.sums})
    biases = len({node.ref.offset for node in program.vectors})
    kept = span * (len(program.states) + sums + biases + len(program.loads) / packing)
    addresses = 2 * (len(program.buffers) + len(program.flags)) + 4 * len(shapes)
    row_tiles = ceil_div(tiling.rows, 8)
    passing = max(
        span * (len(program.stores) + 1) + 8,
        *(row_tiles * (8 * shape.slabs_at_once + 10) + 18 for shape in shapes),
        *(4 * ceil_div(shape.polls, shape.poll_rounds or 1) + 22 for shape in shapes),
    )
    if any(shape.encoding.format == "HalfPairs" for shape in shapes):
        passing += 24
    for shape in shapes:
        if shape.encoding.scatters:
            addresses += min(max(2 * shape.slabs * row_tiles, 12), 32)
    return int(24 + kept + addresses + passing + (8 + 4 * span) * (len(shapes) - 1))
