"""Faults in how the GPU backends print, scale and round their arithmetic."""

from tests.faults.fault import Fault

PARITY = "parity/test_cuda.py::test_parity"
CUDA_CELLS = "parity/test_random_cells.py::test_cuda"
CORNERS = "parity/test_op_corners.py::test_values_and_gradients_are_torchs"
DIGITS = "parity/test_op_corners.py::test_small_activations_keep_their_digits cuda"

FAULTS = (
    Fault(
        "CUDA takes a tie as less",
        "rnngpu/backends/cuda/printer.py",
        '"lt": "{0} < {1}"',
        '"lt": "{0} <= {1}"',
        f"{CORNERS} cuda",
    ),
    Fault(
        "CUDA's constants have three digits",
        "rnngpu/backends/cuda/printer.py",
        "Real({node.ref!r})",
        "Real({node.ref:.3g})",
        CUDA_CELLS,
    ),
    Fault(
        "Triton takes a tie as greater",
        "rnngpu/backends/triton/printer.py",
        '"le": "{0} <= {1}"',
        '"le": "{0} < {1}"',
        f"{CORNERS} triton",
    ),
    Fault(
        "Triton's ReLU hides NaN",
        "rnngpu/backends/triton/printer.py",
        "tl.where({0} <= 0, 0.0, {0})",
        "tl.where({0} > 0, {0}, 0.0)",
        f"{CORNERS} triton",
    ),
    Fault(
        "CUDA's ReLU hides NaN",
        "kernels/cuda/numerics.cuh",
        "x <= Real(0) ? Real(0) : x",
        "x > Real(0) ? x : Real(0)",
        f"{CORNERS} cuda",
    ),
    Fault(
        "bfloat16 rounds a tie upwards",
        "kernels/cuda/numerics.cuh",
        "0x7fff + (bits >> 16 & 1)",
        "0x8000",
        "parity/test_op_corners.py::test_cuda_rounds_an_output_to_the_nearest_even",
    ),
    Fault(
        "tanh has no series near zero",
        "kernels/cuda/numerics.cuh",
        "square < 0.0625f ?",
        "square < 0.0f ?",
        DIGITS,
    ),
    Fault(
        "softplus's series is cut short",
        "kernels/cuda/numerics.cuh",
        "int power = 11;",
        "int power = 3;",
        DIGITS,
    ),
    Fault(
        "a row's scale comes from one warp",
        "kernels/cuda/product.cuh",
        "if constexpr (OPERAND_WARPS > 1)",
        "if constexpr (false)",
        PARITY,
    ),
    Fault(
        "an operand's padding is not cleared",
        "kernels/cuda/product.cuh",
        "if (i >= present) part.at[i] = 0.0f;",
        "",
        "persistent/test_corners.py::test_what_a_cell_computes_past_its_width_reaches_no_product",
    ),
    Fault(
        "a bounded state's scale ignores its initial value",
        "kernels/cuda/product.cuh",
        "larger(warp_max(largest_in(row)), bits_of(1.0f))",
        "bits_of(1.0f)",
        PARITY,
    ),
    Fault(
        "a tile's scale is read before it is written",
        "kernels/cuda/product.cuh",
        "        sync_block();\n        tile_factor",
        "        tile_factor",
        PARITY,
    ),
)
