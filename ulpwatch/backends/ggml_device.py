"""Computes a ggml graph on one device. No scheduler is used, so nothing falls back to the CPU unseen."""

from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import ggml
import numpy as np

from ulpwatch.backends.base import Call
from ulpwatch.backends.ggml import kind_of
from ulpwatch.backends.ggml_graphs import Graph
from ulpwatch.backends.memory import view
from ulpwatch.errors import NoVerdictError, UnsupportedError

_MAX_TENSORS = 16
_CPU_FEATURES = ("avx2", "avx512", "fma", "f16c", "neon", "sve", "llamafile")


def list_devices() -> dict[str, Any]:
    devices = map(ggml.ggml_backend_dev_get, range(ggml.ggml_backend_dev_count()))
    return {ggml.ggml_backend_dev_name(device).decode().lower(): device for device in devices}


def _find_device(wanted: str) -> Any:
    """By its name, or the first of a kind."""
    devices = list_devices()
    for name, device in devices.items():
        number = name[len(name.rstrip("0123456789")) :]
        if wanted in (name, kind_of(name), kind_of(name) + number):
            return device
    raise NoVerdictError("infrastructure", f"this build of ggml has no {wanted}; it has {', '.join(devices)}")


class GgmlDevice:
    def __init__(self, name: str, quantize: str | None) -> None:
        device = _find_device(name)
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
        size = _MAX_TENSORS * ggml.ggml_tensor_overhead() + ggml.ggml_graph_overhead()
        with ExitStack() as held:
            context: Any = ggml.ggml_init(
                ggml.ggml_init_params(mem_size=size, mem_buffer=None, no_alloc=True)
            )
            held.callback(ggml.ggml_free, context)
            graph = Graph(context, call, self._quantize)
            nodes = self._nodes(graph)
            if not (memory := ggml.ggml_backend_alloc_ctx_tensors(context, self._backend)):
                raise NoVerdictError("infrastructure", "ggml cannot allocate the tensors")
            held.callback(ggml.ggml_backend_buffer_free, memory)
            # NaN in both float types, so that an element that is never written stands out.
            ggml.ggml_backend_buffer_clear(memory, 0xFF)
            self._compute(graph, nodes, call)

    def _nodes(self, graph: Graph) -> Any:
        nodes = ggml.ggml_new_graph(graph.context)
        ggml.ggml_build_forward_expand(nodes, graph.result)
        for number in range(ggml.ggml_graph_n_nodes(nodes)):
            node = ggml.ggml_graph_node(nodes, number)
            if not ggml.ggml_backend_supports_op(self._backend, node):
                raise UnsupportedError(f"this ggml device declines {ggml.ggml_op_desc(node).decode()}")
        return nodes

    def _compute(self, graph: Graph, nodes: Any, call: Call) -> None:
        for tensor, data in graph.leaves:
            ggml.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        if status := ggml.ggml_backend_graph_compute(self._backend, nodes):
            raise NoVerdictError("crash", f"ggml's computation failed with status {status}")
        out = view(call, "out")
        result = np.empty(out.shape, out.dtype)
        if (size := ggml.ggml_nbytes(graph.result)) != result.nbytes:
            raise NoVerdictError(
                "crash", f"ggml's result has {size} bytes, but the output has {result.nbytes}"
            )
        ggml.ggml_backend_tensor_get(graph.result, result.ctypes.data, 0, size)
        out[...] = result
