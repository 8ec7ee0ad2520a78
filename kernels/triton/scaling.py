"""Scales float32 factors into float16, which has TF32's precision in half the memory.

A scale is the power of two that brings the largest finite value to between 2¹⁴ and 2¹⁵. Values down
to 2⁻²⁸ of that keep all their bits, and infinities and NaN pass through.
"""

import triton
import triton.language as tl

_ONE = tl.constexpr(1 << 23)  # the last bit of a float32's exponent
_NOT_FINITE = tl.constexpr(255 << 23)
_BLOCK = tl.constexpr(2048)


@triton.jit
def exponents(values: tl.tensor) -> tl.tensor:
    """As integers that order as the magnitudes do. What is not finite counts as zero."""
    bits = values.to(tl.int32, bitcast=True) & _NOT_FINITE
    return tl.where(bits == _NOT_FINITE, 0, bits)


@triton.jit
def scales(largest: tl.tensor) -> tl.tuple:
    """The scale for values of this exponent, and its inverse. Both are normal numbers."""
    inverse = tl.maximum(largest - 14 * _ONE, _ONE)
    scale = -inverse + 254 * _ONE
    return scale.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)


@triton.jit
def weight_scales(first: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """`scales` for so many weights in a row."""
    largest = tl.full((_BLOCK,), 0, tl.int32)
    for start in range(0, count, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        weights = tl.load(first + index, mask=index < count, other=0.0)
        largest = tl.maximum(largest, exponents(weights))
    return scales(tl.max(largest, 0))
