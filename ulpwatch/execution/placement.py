"""Decides where a check is computed: on the GPU that holds its tensors, or on the CPU.

Only a pass is taken from a GPU. Anything else is judged again on the CPU, where the search for a cause runs.
"""

import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError
from ulpwatch.execution.check import CheckedOutputs, without_diagnosis
from ulpwatch.ops.base import Op
from ulpwatch.ops.quantize import Quantize
from ulpwatch.scan.sampling import Selection
from ulpwatch.tensors.arrays import OnDevice, on_host, working_on
from ulpwatch.tensors.convert import is_torch
from ulpwatch.tensors.dtypes import Tensors
from ulpwatch.tensors.nested import leaves

ReferenceDevice = Literal["auto", "cpu"] | None

SETTING = "ULPWATCH_REFERENCE_DEVICE"
# Fewer elements are copied and judged before a GPU would have launched its kernels.
FEWEST_ELEMENTS = 2**18
# Tensile's, TOSA's and `matrix_unit` define a CPU's arithmetic bit for bit. A plugin's expects NumPy arrays.
_RULES = ("auto", "allclose", "exact", "ulp", "none", "cosine", "pcc", "ggml_relative", "ggml_nmse")

logger = logging.getLogger("ulpwatch")


class Options(NamedTuple):
    """The arguments of a public function that say how to judge."""

    checks: Sequence[Mapping[str, Any]] | None
    selection: Selection
    reference_device: ReferenceDevice
    precision: Precision

    def stays_on_device(self, outputs: object, inputs: object, op: Op | None) -> bool:
        """Whether to read a call's tensors without copying them to the host. `op` is None for a function."""
        stays = stays_on_device(self.reference_device, (outputs, inputs), self.checks, self.selection)
        return stays and (op is None or _suits_device(op, inputs))


def device_for(wanted: ReferenceDevice, tensors: object) -> Any:
    """The PyTorch device on which to judge these tensors, which may be nested, or None for the CPU."""
    held = [x for x in leaves(tensors) if is_torch(x) and not x.is_cpu and has_float64(x.device)]
    if not (held or wanted):
        return None
    field, given = ("reference_device", wanted) if wanted else (SETTING, os.environ.get(SETTING) or "auto")
    if (choice := str(given).strip().lower()) not in ("auto", "cpu"):
        raise InputError(f'expected "auto" or "cpu", got {given!r:.60}', field)
    is_large = sum(x.numel() for x in held) >= FEWEST_ELEMENTS
    return held[0].device if is_large and choice == "auto" else None


def stays_on_device(wanted: ReferenceDevice, tensors: object, checks: Any, selection: Selection) -> bool:
    """Whether to read `tensors` without copying them to the host."""
    if device_for(wanted, tensors) is None:
        return False
    is_known = checks is None or (
        isinstance(checks, list | tuple)
        and all(isinstance(x, Mapping) and x.get("rule") in _RULES for x in checks)
    )
    return is_known and selection.elements_to_validate < 0 and not selection.wants_listing


def _suits_device(op: Op, inputs: object) -> bool:
    if isinstance(op, Quantize) or not op.is_built_in or not isinstance(inputs, Mapping):
        return False
    size = op.unit_of_work({name: getattr(x, "shape", ()) for name, x in inputs.items()})
    return size is None or size >= FEWEST_ELEMENTS


def has_float64(device: Any) -> bool:
    """Only those that are known to have it, since some others take float64 and compute in less."""
    if device.type == "xpu":
        return bool(sys.modules["torch"].xpu.get_device_properties(device).has_fp64)
    return bool(device.type == "cuda")


def on_device_first(
    check: Callable[..., CheckedOutputs], *groups: Tensors, device: Any = None
) -> CheckedOutputs:
    """Calls `check` with these groups of tensors: on the device that holds one, or if large on `device`."""
    tensors = [x for group in groups for x in group.values()]
    devices = [x.tensor.device for x in tensors if isinstance(x, OnDevice)]
    if device is not None and sum(x.size for x in tensors) >= FEWEST_ELEMENTS:
        devices.append(device)
    if not devices:
        return check(*groups)
    usable = next(filter(has_float64, devices), None)
    if usable is not None:
        if checked := _passed_on_device(check, groups, usable):
            return checked
        # The attempt may have filled the GPU. It also left right answers where `torch.empty` would find them.
        sys.modules["torch"].cuda.empty_cache()
    return check(*({name: on_host(x) for name, x in group.items()} for group in groups))


def _passed_on_device(
    check: Callable[..., CheckedOutputs], groups: tuple[Tensors, ...], device: Any
) -> CheckedOutputs | None:
    from ulpwatch.tensors.device import DeviceArray

    try:
        _require_own_kernels()
        with working_on(device), without_diagnosis():
            checked = check(
                *({name: DeviceArray.on(device, x) for name, x in group.items()} for group in groups)
            )
    except Exception as error:
        # It may lack the memory or an operation. If the fault is the caller's, the CPU raises it again.
        logger.info("The check moves from %s to the CPU: %s", device, repr(error))
        return None
    if all(output.report.passed for output in checked.values()):
        logger.info("The check was computed on %s.", device)
        return checked
    logger.info("The check did not pass on %s, and is made again on the CPU.", device)
    return None


def _require_own_kernels() -> None:
    """A library such as FlagGems replaces PyTorch's kernels, and would then compute its own reference."""
    torch = sys.modules["torch"]
    for key in [x for x in torch.library._impls if x.startswith("aten/") and x.endswith(("CUDA", "XPU"))]:
        _, op, backend = key.split("/")
        # PyTorch registers a few of its own in the same way.
        own = f"\n{backend}: registered at {Path(torch.__path__[0], '_native')}"
        if own not in torch._C._dispatch_dump(f"aten::{op}"):
            raise NotImplementedError(f"a reference while PyTorch's {op} is replaced")
