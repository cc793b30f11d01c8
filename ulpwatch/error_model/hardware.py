"""The GPUs whose arithmetic is modelled, and how to tell which one a tensor or a backend is on."""

import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from ulpwatch.error_model.matrix_units import MatrixUnit

# `other` is any device that has no model of its own.
Hardware = Literal["v100", "a100", "ada", "h100", "b200", "mi200", "mi300", "cpu", "other"]
# What a unit multiplies. It also takes anything narrower.
OperandKind = Literal["tf32", "bfloat16", "float16", "float8"]

_DLPACK_CPU = 1


def _units(sixteen: MatrixUnit, float8: MatrixUnit | None = None) -> dict[OperandKind, MatrixUnit]:
    """A GPU without float8 units widens such operands to 16 bits."""
    tf32 = replace(sixteen, terms=sixteen.terms // 2)
    return {"tf32": tf32, "bfloat16": sixteen, "float16": sixteen, "float8": float8 or sixteen}


_CDNA2 = MatrixUnit(4, design="cdna2")
MATRIX_UNITS: dict[Hardware, dict[OperandKind, MatrixUnit]] = {
    "b200": _units(MatrixUnit(16, 25), MatrixUnit(32, 25)),
    "h100": _units(MatrixUnit(16, 25), MatrixUnit(32, 13, 13)),
    "a100": _units(MatrixUnit(8, 24)),
    "ada": _units(MatrixUnit(8, 24), MatrixUnit(16, 13, 13)),
    "v100": {"float16": MatrixUnit(4, 23), "float8": MatrixUnit(4, 23)},
    "mi200": {"bfloat16": _CDNA2, "float16": _CDNA2, "float8": _CDNA2},
    "mi300": _units(MatrixUnit(8, 24, design="cdna3"), MatrixUnit(16, 24, design="cdna3_float8")),
}

# Architectures first, and then the names of products, since not every backend reports an architecture.
_DESCRIPTIONS: dict[Hardware, str] = {
    "v100": r"sm_7[02]|G?V100S?|TITAN V",
    "ada": r"sm_89|L(4|20|40S?)|Ada|RTX 40[5-9]0",
    "a100": r"sm_(75|8[067])|A(2|10G?|16|30|40|[18]00)|T4|RTX (A\d{4}|[23]0[5-9]0)",
    "h100": r"sm_90a?|G?H(20|[128]00)",
    "b200": r"sm_1[012]\d[af]?|G?B(10|[123]00)|Blackwell|RTX 50[5-9]0",
    "mi200": r"gfx90a|MI2[15]0X?",
    "mi300": r"gfx94[012]|MI3[02]\d[AX]?",
}


def hardware_named(description: str) -> Hardware:
    """The hardware that a device's name or architecture stands for, as in "NVIDIA H200" or "gfx942"."""
    found = (name for name, pattern in _DESCRIPTIONS.items() if re.search(rf"\b({pattern})\b", description))
    return next(found, "other")


def hardware_in(environment: Mapping[str, str]) -> Hardware:
    """The hardware that a backend's environment describes."""
    by_architecture = hardware_named(environment.get("architecture", ""))
    return hardware_named(environment.get("device", "")) if by_architecture == "other" else by_architecture


def hardware_of(*tensors: object) -> Hardware | None:
    """The hardware of the first tensor that is not in host memory. Tuples, lists and dicts are searched."""
    for tensor in tensors:
        if isinstance(tensor, Mapping):
            found = hardware_of(*tensor.values())
        elif isinstance(tensor, tuple | list):
            # Nested lists of numbers may be long, and are on no device.
            found = None if not tensor or isinstance(tensor[0], int | float) else hardware_of(*tensor)
        else:
            description = _device_description(tensor)
            found = None if description is None else hardware_named(description)
        if found:
            return found
    return None


def _device_description(tensor: Any) -> str | None:
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        if tensor.device.type != "cuda":
            return None if tensor.device.type == "cpu" else ""
        if torch.version.hip:
            return str(torch.cuda.get_device_properties(tensor.device).gcnArchName)
        return "sm_{}{}".format(*torch.cuda.get_device_capability(tensor.device))
    # A JAX array may be spread over several devices, and then has no DLPack device.
    if hasattr(tensor, "devices"):
        device = next(iter(tensor.devices()))
        if device.platform == "cpu":
            return None
    elif hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] != _DLPACK_CPU:
        device = getattr(tensor, "device", None)
    else:
        return None
    # This is "90" in CuPy, and "9.0" or "gfx942" in JAX.
    capability = str(getattr(device, "compute_capability", "")).replace(".", "")
    return f"sm_{capability}" if capability.isdigit() else capability
