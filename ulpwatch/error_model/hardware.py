"""The GPUs whose arithmetic is modelled, and how to tell which one a tensor or a backend is on."""

import re
import sys
from dataclasses import replace
from typing import Any, Literal

from ulpwatch.error_model.matrix_units import MatrixUnit
from ulpwatch.tensors.convert import DLPACK_CPU, is_torch
from ulpwatch.tensors.nested import leaves

# `other` is any device that has no model of its own.
Hardware = Literal["v100", "a100", "ada", "h100", "b200", "mi200", "mi300", "cpu", "other"]
# What a unit multiplies. It also takes anything narrower.
OperandKind = Literal["tf32", "bfloat16", "float16", "float8"]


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

# A backend describes a device by its architecture, such as sm_90, or only by its name.
_ARCHITECTURES: dict[Hardware, str] = {
    "v100": "sm_7[02]",
    "a100": "sm_(75|8[067])",
    "ada": "sm_89",
    "h100": "sm_90",
    "b200": r"sm_1[012]\d",
    "mi200": "gfx90a|MI2[15]0X?",
    "mi300": r"gfx94[012]|MI3[02]\d[AX]?",
}
_NVIDIA_NAMES: dict[Hardware, str] = {
    "v100": "G?V100S?|TITAN V",
    "ada": "L(4|20|40S?)|Ada|RTX 40[5-9]0",
    "a100": r"A(2|10G?|16|30|40|[18]00)|T4|RTX (A\d{4}|[23]0[5-9]0)",
    "h100": "G?H(20|[128]00)",
    "b200": "G?B(10|[123]00)|Blackwell|RTX 50[5-9]0",
}


def hardware_named(description: str) -> Hardware:
    """The hardware that a device's description stands for, as in "NVIDIA H200" or "gfx942"."""
    is_nvidia = re.search("NVIDIA|Tesla|GeForce|Quadro", description)
    for patterns in (_ARCHITECTURES, _NVIDIA_NAMES if is_nvidia else {}):
        for name, pattern in patterns.items():
            if re.search(rf"\b({pattern})\b", description):
                return name
    return "other"


def hardware_of(*tensors: object) -> Hardware | None:
    """The hardware of the first tensor that is not in host memory. Tuples, lists and dicts are searched."""
    descriptions = map(device_architecture, leaves(tensors))
    return next((hardware_named(x) for x in descriptions if x is not None), None)


def device_architecture(tensor: Any) -> str | None:
    """Such as "sm_90". It is empty if it is not known, and None for a tensor in host memory."""
    if is_torch(tensor):
        torch = sys.modules["torch"]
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
    elif hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] != DLPACK_CPU:
        device = getattr(tensor, "device", None)
    else:
        return None
    # This is "90" in CuPy, and "9.0" or "gfx942" in JAX.
    capability = str(getattr(device, "compute_capability", "")).replace(".", "")
    return f"sm_{capability}" if capability.isdigit() else capability
