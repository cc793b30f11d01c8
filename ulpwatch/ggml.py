"""ggml's quantised products, for a kernel that runs elsewhere. docs/reference/ggml.md describes them."""

import numpy as np

from ulpwatch.backends.ggml_quants import ACTIVATION_TYPES, as_multiplied, block_layout, off_ties
from ulpwatch.errors import InputError, NoVerdictError, UnsupportedError, look_up
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array

__all__ = ["mul_mat_inputs", "without_ties"]


def mul_mat_inputs(weights: object, activations: object, quantize: str) -> dict[str, Array]:
    """The inputs of the op `mul_mat` that hold the numbers that ggml's CPU kernel multiplies.

    `weights` is uint8 [..., M, bytes], with rows of blocks of the type `quantize`, as a .gguf file has them.
    `activations` is float32 or float16 [..., N, K].
    """
    rows, kind = _checked(activations, quantize)
    blocks, (values, size) = as_array(weights), block_layout(kind)
    length = rows.shape[-1] // values * size
    if blocks.dtype != np.uint8 or blocks.ndim < 2 or not blocks.size or blocks.shape[-1] != length:
        raise InputError(
            f"expected uint8 [..., M, {length}], the bytes of rows of {rows.shape[-1]} values in {kind}; "
            f"got {blocks.dtype.name} {list(blocks.shape)}",
            "weights",
        )
    a, b = as_multiplied(np.ascontiguousarray(blocks), rows, kind, on_cpu=True)
    return {"a": a, "b": b}


def without_ties(activations: object, quantize: str) -> Array:
    """The activations in float32, moved slightly where correct kernels could round them to either side."""
    return off_ties(*_checked(activations, quantize))


def _checked(activations: object, quantize: str) -> tuple[Array, str]:
    look_up("quantize", quantize, ACTIVATION_TYPES)
    rows, kind = as_array(activations), quantize.lower()
    try:
        values = block_layout(kind)[0]
    except (NoVerdictError, UnsupportedError) as error:
        raise InputError(str(error)) from None
    is_matrix = rows.dtype.name in ("float32", "float16") and rows.ndim >= 2 and rows.size
    if not is_matrix or rows.shape[-1] % values:
        raise InputError(
            f"expected non-empty float32 or float16 [..., N, K], with K a multiple of {values}; "
            f"got {rows.dtype.name} {list(rows.shape)}",
            "activations",
        )
    if not np.isfinite(rows).all():
        raise InputError(f"ggml does not define a product in {kind} of NaN or infinity", "activations")
    return rows, kind
