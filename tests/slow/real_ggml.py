"""Runs one op of ggml's CPU backend on NumPy arrays."""

import ctypes
import importlib

import numpy as np

TYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "int64": "I64"}


def run_ggml(function, *arguments):
    """Calls `ggml_<function>` with each array as a tensor. The result has four axes."""
    ggml = importlib.import_module("ggml")
    context = ggml.ggml_init(ggml.ggml_init_params(2**24, None, False))
    try:
        operands = [_tensor(ggml, context, x) if isinstance(x, np.ndarray) else x for x in arguments]
        result = getattr(ggml, f"ggml_{function}")(context, *operands)
        graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, result)
        assert ggml.ggml_graph_compute_with_ctx(context, graph, 1) == 0
        data = ctypes.string_at(ggml.ggml_get_data(result), ggml.ggml_nbytes(result))
        return np.frombuffer(data, f"f{ggml.ggml_element_size(result)}").reshape(result.contents.ne[::-1])
    finally:
        ggml.ggml_free(context)


def _tensor(ggml, context, array):
    sizes = (*array.shape[::-1], 1, 1, 1)[:4]
    tensor = ggml.ggml_new_tensor_4d(context, getattr(ggml, f"GGML_TYPE_{TYPES[array.dtype.name]}"), *sizes)
    ctypes.memmove(ggml.ggml_get_data(tensor), array.tobytes(), array.nbytes)
    return tensor
