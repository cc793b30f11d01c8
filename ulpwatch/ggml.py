"""ggml's quantised products, for a kernel that runs elsewhere. docs/reference/ggml.md describes them."""

import numpy as np

from ulpwatch.backends.ggml_quants import ACTIVATION_TYPES, as_multiplied, block_layout
from ulpwatch.errors import InputError, NoVerdictError, UnsupportedError, look_up
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import Array

__all__ = ["mul_mat_inputs"]


def mul_mat_inputs(weights: object, activations: object, quantize: str) -> dict[str, Array]:
    """The inputs of the op `mul_mat` that hold the numbers that ggml's CPU kernel multiplies.

    `weights` is uint8 [..., M, bytes], with rows of blocks of the type `quantize`, as a .gguf file has them.
    `activations` is float32 or float16 [..., N, K].
    """
    kind = str(quantize).lower()
    look_up("quantize", kind, ACTIVATION_TYPES)
    blocks, rows = as_array(weights), as_array(activations)
    try:
        values, size = block_layout(kind)
    except (NoVerdictError, UnsupportedError) as error:
        raise InputError(str(error)) from None
    if (
        rows.dtype.name not in ("float32", "float16")
        or rows.ndim < 2
        or not rows.size
        or rows.shape[-1] % values
    ):
        raise InputError(
            f"expected non-empty float32 or float16 [..., N, K], with K a multiple of {values}; "
            f"got {rows.dtype.name} {list(rows.shape)}",
            "activations",
        )
    if not np.isfinite(rows).all():
        raise InputError(f"ggml does not define a product in {kind} of NaN or infinity", "activations")
    length = rows.shape[-1] // values * size
    if blocks.dtype != np.uint8 or blocks.ndim < 2 or not blocks.size or blocks.shape[-1] != length:
        raise InputError(
            f"expected uint8 [..., M, {length}], the bytes of rows of {rows.shape[-1]} values in {kind}; "
            f"got {blocks.dtype.name} {list(blocks.shape)}",
            "weights",
        )
    a, b = as_multiplied(np.ascontiguousarray(blocks), rows, kind, on_cpu=True)
    return {"a": a, "b": b}
