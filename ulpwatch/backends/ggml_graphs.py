"""Each op as a ggml graph. ggml aborts on what it cannot do, so that is declined here first."""

import ctypes
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import ggml
import numpy as np

from ulpwatch.backends.base import Call
from ulpwatch.backends.ggml_quants import quantized, split_operands
from ulpwatch.backends.memory import input_names, view
from ulpwatch.errors import UnsupportedError
from ulpwatch.tensors.dtypes import Array, Shape

_TYPES = {"float32": ggml.GGML_TYPE_F32, "float16": ggml.GGML_TYPE_F16}


class Graph:
    """`result` is the last node, and `leaves` are the tensors to upload, each with its data."""

    def __init__(self, context: Any, call: Call, quantize: str | None) -> None:
        if call.op is None or call.op not in _BUILDERS:
            raise UnsupportedError(f"the ggml backend runs only {', '.join(_BUILDERS)}")
        if quantize and _BUILDERS[call.op] is not _mul_mat:
            raise UnsupportedError("the ggml backend quantizes only matmul and mul_mat")
        if call.outputs != ["out"] or call.buffers["out"].dtype not in _TYPES:
            raise UnsupportedError("the ggml backend has one output, of float32 or float16")
        self.context = context
        self.op = call.op
        self.inputs = {name: view(call, name) for name in input_names(call)}
        self.scalars = call.scalars
        self.quantize = quantize
        self.leaves: list[tuple[Any, Array]] = []
        self.result = _BUILDERS[call.op](self)
        if call.buffers["out"].dtype == "float16":
            self.result = ggml.ggml_cast(context, self.result, ggml.GGML_TYPE_F16)

    def leaf(self, data: Array, kind: int, shape: Shape) -> Any:
        extents = (ctypes.c_int64 * len(shape))(*reversed(shape))
        tensor = ggml.ggml_new_tensor(self.context, kind, len(shape), extents)
        self.leaves.append((tensor, np.ascontiguousarray(data)))
        return tensor

    def float32(self, name: str) -> Any:
        data = self.inputs[name]
        if data.dtype != np.float32 or not 1 <= data.ndim <= 4 or not data.size:
            raise UnsupportedError(f"ggml takes {name} as non-empty float32 of 1 to 4 dimensions")
        return self.leaf(data, ggml.GGML_TYPE_F32, data.shape)


def _pad_reflect_1d(graph: Graph) -> Any:
    left, right = graph.scalars["left"], graph.scalars["right"]
    return ggml.ggml_pad_reflect_1d(graph.context, graph.float32("x"), left, right)


def _mul_mat(graph: Graph) -> Any:
    weights, activations = split_operands(graph.op, graph.inputs, graph.quantize)
    batches = zip_longest(weights.shape[-3::-1], activations.shape[-3::-1], fillvalue=1)
    if any(theirs % ours for ours, theirs in batches):
        raise UnsupportedError("ggml repeats the weights over the activations' batches, but not the reverse")
    if graph.quantize:
        kind = getattr(ggml, f"GGML_TYPE_{graph.quantize}")
        left = graph.leaf(quantized(weights, graph.quantize), kind, weights.shape)
    else:
        left = graph.leaf(weights, _TYPES[weights.dtype.name], weights.shape)
    # Only float16 weights take float16 activations.
    if graph.quantize or weights.dtype == np.float32:
        activations = activations.astype(np.float32)
    right = graph.leaf(activations, _TYPES[activations.dtype.name], activations.shape)
    return ggml.ggml_mul_mat(graph.context, left, right)


def _softmax(graph: Graph) -> Any:
    if graph.scalars.get("axis", -1) not in (-1, graph.inputs["x"].ndim - 1):
        raise UnsupportedError("ggml's softmax is along the last axis")
    return ggml.ggml_soft_max(graph.context, graph.float32("x"))


def _norm(normalise: Callable[..., Any]) -> Callable[[Graph], Any]:
    def build(graph: Graph) -> Any:
        result = normalise(graph.context, graph.float32("x"), graph.scalars["eps"])
        for name, combine in (("weight", ggml.ggml_mul), ("bias", ggml.ggml_add)):
            if name in graph.inputs:
                result = combine(graph.context, result, graph.float32(name))
        return result

    return build


_BUILDERS: dict[str, Callable[[Graph], Any]] = {
    "pad_reflect_1d": _pad_reflect_1d,
    "matmul": _mul_mat,
    "mul_mat": _mul_mat,
    "softmax": _softmax,
    "rms_norm": _norm(ggml.ggml_rms_norm),
    "layer_norm": _norm(ggml.ggml_norm),
}
