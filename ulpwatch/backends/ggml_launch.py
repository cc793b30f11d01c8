"""Builds a ggml graph for an op, and computes it on one device.

ggml aborts on what it cannot do, so such cases are declined first. No ggml scheduler is used, so nothing
falls back to the CPU unnoticed.
"""

import ctypes
from collections.abc import Callable, Collection
from contextlib import ExitStack
from importlib.metadata import version
from itertools import zip_longest
from typing import Any

import ggml
import numpy as np

from ulpwatch.backends.arrays import input_names, view
from ulpwatch.backends.base import Call
from ulpwatch.backends.ggml_guards import GuardedInput, GuardedOutput, GuardedTensor
from ulpwatch.backends.ggml_quants import split_operands
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.tensors.dtypes import Array, Shape

_TYPES = {"float32": ggml.GGML_TYPE_F32, "float16": ggml.GGML_TYPE_F16}

_ROPE_FLOATS = ("freq_base", "freq_scale", "ext_factor", "attn_factor", "beta_fast", "beta_slow")
# Each comes with two more, for its guard zones.
_MAX_TENSORS = 16
_CPU_FEATURES = ("avx2", "avx512", "fma", "f16c", "neon", "sve", "llamafile")


def list_devices() -> dict[str, Any]:
    devices = map(ggml.ggml_backend_dev_get, range(ggml.ggml_backend_dev_count()))
    return {ggml.ggml_backend_dev_name(device).decode().lower(): device for device in devices}


class GgmlDevice:
    def __init__(self, device: Any, name: str, quantize: str | None) -> None:
        self._quantize = quantize
        self._backend: Any = ggml.ggml_backend_dev_init(device, None)
        if not self._backend:
            raise NoVerdictError("infrastructure", f"ggml cannot start {name}")
        self.environment = {
            "device": ggml.ggml_backend_dev_description(device).decode().strip(),
            "driver": f"ggml {ggml.ggml_version().decode()}",
            "backend": ggml.ggml_backend_name(self._backend).decode(),
            "ggml-python": version("ggml-python"),
        }
        if name == "cpu":
            built_with = (feature for feature in _CPU_FEATURES if getattr(ggml, f"ggml_cpu_has_{feature}")())
            self.environment["flags"] = " ".join(built_with)

    def launch(self, call: Call) -> None:
        size = 3 * _MAX_TENSORS * ggml.ggml_tensor_overhead() + ggml.ggml_graph_overhead()
        with ExitStack() as resources:
            context: Any = ggml.ggml_init(
                ggml.ggml_init_params(mem_size=size, mem_buffer=None, no_alloc=True)
            )
            resources.callback(ggml.ggml_free, context)
            graph = Graph(context, call, self._quantize)
            nodes = self._nodes(graph)
            tensors = _guarded_tensors(graph, nodes, call)
            for tensor in tensors:
                resources.enter_context(tensor.on_device(context, self._backend))
            if status := ggml.ggml_backend_graph_compute(self._backend, nodes):
                raise NoVerdictError("crash", f"ggml's computation failed with status {status}")
            for tensor in tensors:
                tensor.copy_back()

    def _nodes(self, graph: "Graph") -> Any:
        nodes = ggml.ggml_new_graph(graph.context)
        ggml.ggml_build_forward_expand(nodes, graph.result)
        for number in range(ggml.ggml_graph_n_nodes(nodes)):
            node = ggml.ggml_graph_node(nodes, number)
            if not ggml.ggml_backend_supports_op(self._backend, node):
                raise UnsupportedError(f"this ggml device declines {ggml.ggml_op_desc(node).decode()}")
        return nodes


def _guarded_tensors(graph: "Graph", nodes: Any, call: Call) -> list[GuardedTensor]:
    """The result comes last, so that it prevails where the output is an input's alias."""
    out = view(call, "out")
    if (size := ggml.ggml_nbytes(graph.result)) != out.nbytes:
        raise NoVerdictError("crash", f"ggml's result has {size} bytes, but the output has {out.nbytes}")
    steps = (ggml.ggml_graph_node(nodes, number) for number in range(ggml.ggml_graph_n_nodes(nodes) - 1))
    return [
        *(GuardedInput(tensor, call, name, data) for name, tensor, data in graph.leaves),
        # 0xFF is NaN in both float types, so an element that a step never writes spoils the result.
        *(
            GuardedTensor(step, call, "out", np.full(ggml.ggml_nbytes(step), 0xFF, np.uint8))
            for step in steps
        ),
        GuardedOutput(graph.result, call, "out", out),
    ]


class Graph:
    """An op's ggml graph. `result` is the last node, and `leaves` has each input's name, tensor and data."""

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
        self.leaves: list[tuple[str, Any, Array]] = []
        self.result = _BUILDERS[call.op](self)
        if self.result.contents.type != _TYPES[call.buffers["out"].dtype]:
            if call.buffers["out"].dtype == "float32":
                raise UnsupportedError(f"ggml's {call.op} of float16 gives float16")
            self.result = ggml.ggml_cast(context, self.result, ggml.GGML_TYPE_F16)

    def leaf(self, name: str, data: Array, kind: int, shape: Shape) -> Any:
        extents = (ctypes.c_int64 * len(shape))(*reversed(shape))
        tensor = ggml.ggml_new_tensor(self.context, kind, len(shape), extents)
        self.leaves.append((name, tensor, data))
        return tensor

    def tensor(self, name: str, dtypes: Collection[str] = ("float32",)) -> Any:
        """The input as a leaf, or None for an optional one that the case leaves out."""
        if (data := self.inputs.get(name)) is None:
            return None
        if data.dtype.name not in dtypes or not 1 <= data.ndim <= 4 or not data.size:
            raise UnsupportedError(
                f"ggml takes {name} as non-empty {' or '.join(dtypes)} of 1 to 4 dimensions"
            )
        return self.leaf(name, data, _TYPES[data.dtype.name], data.shape)


def _pad_reflect_1d(graph: Graph) -> Any:
    left, right = graph.scalars["left"], graph.scalars["right"]
    return ggml.ggml_pad_reflect_1d(graph.context, graph.tensor("x"), left, right)


def _mul_mat(graph: Graph) -> Any:
    weights, activations = split_operands(graph.op, graph.inputs, graph.quantize)
    weights_name, activations_name = "ba" if graph.op == "matmul" else "ab"
    batches = zip_longest(weights.shape[-3::-1], activations.shape[-3::-1], fillvalue=1)
    if any(activation_count % weight_count for weight_count, activation_count in batches):
        raise UnsupportedError("ggml repeats the weights over the activations' batches, but not the reverse")
    if graph.quantize:
        kind = getattr(ggml, f"GGML_TYPE_{graph.quantize.upper()}")
        left = graph.leaf(weights_name, weights, kind, (*weights.shape[:-1], activations.shape[-1]))
    else:
        left = graph.leaf(weights_name, weights, _TYPES[weights.dtype.name], weights.shape)
    # Only float16 weights take float16 activations.
    if graph.quantize or weights.dtype == np.float32:
        activations = activations.astype(np.float32)
    right = graph.leaf(activations_name, activations, _TYPES[activations.dtype.name], activations.shape)
    return ggml.ggml_mul_mat(graph.context, left, right)


def _softmax(graph: Graph) -> Any:
    if graph.scalars.get("axis", -1) not in (-1, graph.inputs["x"].ndim - 1):
        raise UnsupportedError("ggml's softmax is along the last axis")
    return ggml.ggml_soft_max(graph.context, graph.tensor("x"))


def _soft_max(graph: Graph) -> Any:
    x, mask, scalars = graph.tensor("x"), graph.tensor("mask", _TYPES), graph.scalars
    result = ggml.ggml_soft_max_ext(graph.context, x, mask, scalars["scale"], scalars["max_bias"])
    if "sinks" in graph.inputs:
        ggml.ggml_soft_max_add_sinks(result, graph.tensor("sinks"))
    return result


def _rope(graph: Graph) -> Any:
    given, scalars, (tokens, _, dim) = graph.inputs["positions"], graph.scalars, graph.inputs["x"].shape[-3:]
    if dim % 2 or np.any(given != given.astype(np.int32)):
        raise UnsupportedError("ggml's rope takes heads of an even size, and positions that int32 can hold")
    name, sections, positions = "ggml_rope_ext", [], given.astype(np.int32).ravel()
    if scalars["mode"] & ggml.GGML_ROPE_TYPE_MROPE:
        # ggml wants four rows. As in the op, the first stands in for any that are missing.
        name, positions = "ggml_rope_multi", np.r_[positions, np.tile(positions[:tokens], 3)][: 4 * tokens]
        sections = [(ctypes.c_int * 4)(*(scalars[f"section_{number}"] for number in range(4)))]
    return getattr(ggml, f"{name}_back" if scalars["inverse"] else name)(
        graph.context,
        graph.tensor("x", _TYPES),
        graph.leaf("positions", positions, ggml.GGML_TYPE_I32, positions.shape),
        graph.tensor("freq_factors"),
        scalars["n_dims"],
        *sections,
        *(scalars[key] for key in ("mode", "n_ctx_orig", *_ROPE_FLOATS)),
    )


def _norm(normalise: Callable[..., Any]) -> Callable[[Graph], Any]:
    def build(graph: Graph) -> Any:
        result = normalise(graph.context, graph.tensor("x"), graph.scalars["eps"])
        for name, combine in (("weight", ggml.ggml_mul), ("bias", ggml.ggml_add)):
            if name in graph.inputs:
                result = combine(graph.context, result, graph.tensor(name))
        return result

    return build


_BUILDERS: dict[str, Callable[[Graph], Any]] = {
    "pad_reflect_1d": _pad_reflect_1d,
    "matmul": _mul_mat,
    "mul_mat": _mul_mat,
    "softmax": _softmax,
    "soft_max": _soft_max,
    "rope": _rope,
    "rms_norm": _norm(ggml.ggml_rms_norm),
    "layer_norm": _norm(ggml.ggml_norm),
}
