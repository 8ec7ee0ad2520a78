"""The products over a whole sequence. Sizes are run-time values, and offsets have 64 bits."""

import triton
import triton.language as tl

from .access import only_if
from .numerics import as_factor, count_to, multiply_add, narrow, widen


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    out_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    share_slices: tl.tensor,
    accumulate: tl.tensor,
    shape: tl.constexpr,
    dtype: tl.constexpr,
    out_dtype: tl.constexpr,
) -> None:
    """A program sums one share of `k` for one tile. Shares lie one below another in `out`."""
    across = (n + shape.columns - 1) // shape.columns
    tile, share = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows = tile // across * shape.rows + tl.arange(0, shape.rows)[:, None]
    columns = tile % across * shape.columns + tl.arange(0, shape.columns)[None, :]
    first = share * share_slices * shape.depth
    a_along, b_along = tl.arange(0, shape.depth)[None, :], tl.arange(0, shape.depth)[:, None]
    a_stride, b_stride = _whole(a_stride, shape.a_run), _whole(b_stride, shape.b_run)
    a, b = _start(a, dtype, shape.a_run), _start(b, dtype, shape.b_run)
    remaining = (k - first).to(tl.int32)
    if shape.transpose_a:
        a += (first + a_along) * a_stride + rows
        a_mask, a_step = rows < _whole(m, shape.a_run), a_stride * shape.depth
    else:
        a += rows.to(tl.int64) * a_stride + (first + a_along)
        a_mask, a_step = rows < m, shape.depth
    if shape.transpose_b:
        b += columns.to(tl.int64) * b_stride + (first + b_along)
        b_mask, b_step = columns < n, shape.depth
    else:
        b += (first + b_along) * b_stride + columns
        b_mask, b_step = columns < _whole(n, shape.b_run), b_stride * shape.depth

    total = tl.full((shape.rows, shape.columns), 0, tl.float32)
    slices = tl.minimum((remaining + shape.depth - 1) // shape.depth, share_slices)
    remaining = _whole(remaining, shape.k_run)
    for index in count_to(slices):
        left = remaining - index * shape.depth
        a_tile = tl.load(a, mask=a_mask & (a_along < left), other=0.0)
        b_tile = tl.load(b, mask=b_mask & (b_along < left), other=0.0)
        if shape.tf32:
            a_tile = as_factor(a_tile, dtype, True)
        if shape.tf32 and shape.transpose_a:  # otherwise `b` comes from `round_weights`
            b_tile = as_factor(b_tile, dtype, True)
        total = multiply_add(a_tile, b_tile, total, shape.tf32)
        a += a_step
        b += b_step

    out = _start(out, out_dtype, shape.out_run)
    out += (share * m + rows) * _whole(out_stride, shape.out_run) + columns
    mask = (rows < m) & (columns < _whole(n, shape.out_run))
    if accumulate != 0:
        total += widen(tl.load(out, mask=mask, other=0.0))
    tl.store(out, narrow(total, out_dtype), mask=mask)


@triton.jit
def round_weights(
    weights: tl.tensor,
    out: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    side: tl.constexpr,
) -> None:
    """A copy in TF32, as `[n, k]`: tensor cores read that order straight from shared memory."""
    across = (k + side - 1) // side
    rows = (tl.program_id(0) // across).to(tl.int64) * side + tl.arange(0, side)[:, None]
    along = (tl.program_id(0) % across).to(tl.int64) * side + tl.arange(0, side)[None, :]
    mask = (rows < n) & (along < k)
    tile = tl.load(_start(weights, tl.float32, 1) + rows * n_stride + along * k_stride, mask=mask)
    tl.store(_start(out, tl.float32, 1) + rows * k + along, as_factor(tile, tl.float32, True), mask)


@triton.jit
def add_shares(
    shares: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    count: tl.tensor,
    accumulate: tl.tensor,
    dtype: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """In a fixed order, so that a gradient repeats bit for bit."""
    size = m.to(tl.int64) * n
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    shares = _start(shares, tl.float32, 1) + index
    out = _start(out, dtype, 1) + index // n * out_stride + index % n
    total = widen(tl.load(out, mask=only_if(accumulate != 0, index < size), other=0.0))
    for _ in count_to(count):
        total += tl.load(shares, mask=index < size, other=0.0)
        shares += size
    tl.store(out, narrow(total, dtype), mask=index < size)


@triton.jit
def _start(address: tl.tensor, dtype: tl.constexpr, run: tl.constexpr) -> tl.tensor:
    start = address.to(tl.int64).to(tl.pointer_type(dtype))
    return tl.multiple_of(start, run * dtype.primitive_bitwidth // 8)


@triton.jit
def _whole(size: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """The same size, in a form that shows the compiler that it holds whole runs."""
    return size // run * run
