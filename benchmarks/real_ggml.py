"""Runs one op of ggml's CPU backend on NumPy arrays."""

import ctypes
import importlib
from typing import Any, NamedTuple

import numpy as np

from benchmarks.problems import Array

TYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "int64": "I64"}


class Quantized(NamedTuple):
    """Rows of blocks of one of ggml's types, as bytes."""

    kind: str
    blocks: Array


def quantize(kind: str, rows: Array) -> Quantized:
    """By ggml's own quantiser."""
    ggml = importlib.import_module("ggml")
    code, rows = getattr(ggml, f"GGML_TYPE_{kind.upper()}"), np.ascontiguousarray(rows, np.float32)
    blocks = np.zeros((len(rows), ggml.ggml_row_size(code, rows.shape[1])), np.uint8)
    source = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    ggml.ggml_quantize_chunk(code, source, blocks.ctypes.data, 0, *rows.shape, None)
    return Quantized(kind, blocks)


def run_ggml(function: str, *arguments: object, sinks: Array | None = None) -> Array:
    """Calls `ggml_<function>` with each array as a tensor. The result has four axes."""
    ggml = importlib.import_module("ggml")
    context = ggml.ggml_init(ggml.ggml_init_params(2**24, None, False))
    try:
        operands = [
            _tensor(ggml, context, x) if isinstance(x, np.ndarray | Quantized) else x for x in arguments
        ]
        result = getattr(ggml, f"ggml_{function}")(context, *operands)
        if sinks is not None:
            ggml.ggml_soft_max_add_sinks(result, _tensor(ggml, context, sinks))
        graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, result)
        assert ggml.ggml_graph_compute_with_ctx(context, graph, 1) == 0
        data = ctypes.string_at(ggml.ggml_get_data(result), ggml.ggml_nbytes(result))
        return np.frombuffer(data, f"f{ggml.ggml_element_size(result)}").reshape(result.contents.ne[::-1])
    finally:
        ggml.ggml_free(context)


def _tensor(ggml: Any, context: Any, given: Array | Quantized) -> Any:
    kind, array = given if isinstance(given, Quantized) else (TYPES[given.dtype.name], given)
    code = getattr(ggml, f"GGML_TYPE_{kind.upper()}")
    length = array.shape[-1] * array.itemsize // ggml.ggml_type_size(code) * ggml.ggml_blck_size(code)
    tensor = ggml.ggml_new_tensor_4d(context, code, *(length, *array.shape[-2::-1], 1, 1, 1)[:4])
    ctypes.memmove(ggml.ggml_get_data(tensor), array.tobytes(), array.nbytes)
    return tensor
