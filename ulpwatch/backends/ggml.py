"""The ggml backend's keys, routes and probe. It tests ggml's own kernels, which `ggml_launch` runs."""

from collections.abc import Iterator
from typing import Any

from ulpwatch.backends.base import Backend, Device, Loaded, check_choice, check_text
from ulpwatch.backends.probing import require, try_route
from ulpwatch.errors import NoVerdictError
from ulpwatch.jsonable import Json

# The softmax of the trial's input.
_PROBE_ANSWER = (0.4404, 0.0596, 0.4404, 0.0596)


def load(kernel: Json, dtype: str) -> Loaded:
    _require_packages()
    from ulpwatch.backends.ggml_launch import GgmlDevice, list_devices

    name = _device(kernel)
    device = GgmlDevice(_find_device(name, list_devices()), name, _quantize(kernel))
    return Loaded(device.launch, device.environment)


def probe() -> Iterator[Device]:
    _require_packages()
    from ulpwatch.backends.ggml_launch import list_devices

    for kind in sorted(set(map(_kind_of, list_devices())), key=lambda kind: (kind != "cpu", kind)):
        # BLAS is a helper that only multiplies large matrices.
        if kind != "blas":
            yield try_route(BACKEND, {"device": kind}, "softmax", _PROBE_ANSWER)


def route(kernel: Json) -> str:
    kind = _kind_of(_device(kernel))
    return "ggml" if kind == "cpu" else f"ggml-{kind}"


def check(kernel: Json) -> None:
    check_text(kernel, "device", r"[A-Za-z]{1,30}[0-9]{0,3}", "a device such as 'cpu', 'metal' or 'cuda1'")
    # Imported here, since it loads NumPy, which the process of a C kernel does without.
    from ulpwatch.backends.ggml_quants import ACTIVATION_TYPES

    check_choice(kernel, "quantize", ACTIVATION_TYPES)


def operands(kernel: Json, op: str | None, inputs: dict[str, Any]) -> dict[str, Any]:
    if op not in ("matmul", "mul_mat"):
        return inputs
    from ulpwatch.backends.ggml_quants import as_multiplied, split_operands

    weights, activations = split_operands(op, inputs, _quantize(kernel))
    weights, activations = as_multiplied(weights, activations, _quantize(kernel), route(kernel) == "ggml")
    return {"a": activations, "b": weights.mT} if op == "matmul" else {"a": weights, "b": activations}


def _kind_of(device: str) -> str:
    """A device's name without its number: `cuda` for CUDA0, and `metal` for MTL0."""
    kind = device.lower().rstrip("0123456789")
    return "metal" if kind == "mtl" else kind


def _find_device(wanted: str, devices: dict[str, Any]) -> Any:
    """The device of this name, or the first of this kind."""
    for name, device in devices.items():
        number = name[len(name.rstrip("0123456789")) :]
        if wanted in (name, _kind_of(name), _kind_of(name) + number):
            return device
    raise NoVerdictError("infrastructure", f"this build of ggml has no {wanted}; it has {', '.join(devices)}")


def _require_packages() -> None:
    for module in ("ggml", "gguf"):
        require(module, "ggml-python gguf")


def _device(kernel: Json) -> str:
    return str(kernel.get("device", "cpu")).lower()


def _quantize(kernel: Json) -> str | None:
    return str(kernel["quantize"]).lower() if "quantize" in kernel else None


BACKEND = Backend(
    "ggml",
    required=(),
    optional=("device", "quantize"),
    load=load,
    probe=probe,
    route=route,
    check=check,
    operands=operands,
)
