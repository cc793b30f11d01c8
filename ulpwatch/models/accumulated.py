"""The error that has built up: each of the port's outputs against a float64 run of the whole reference."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ulpwatch.models.calls import Call, Slot, run_reference
from ulpwatch.models.live import Inputs
from ulpwatch.models.masked_rows import MaskedRows
from ulpwatch.models.modules import Interceptor, is_wide_float, leaves
from ulpwatch.models.recording import Stored
from ulpwatch.models.verdicts import relative_error
from ulpwatch.models.weights import Weight, installed
from ulpwatch.report.stats import Stats
from ulpwatch.rules.closeness import NoCheck
from ulpwatch.scan.judge import judge
from ulpwatch.tensors.convert import as_array
from ulpwatch.tensors.dtypes import MASKED_BELOW, Array, widen

# A second run of a correct port may be this much further from the reference than the first, by chance.
_RERUN_MARGIN = 2


class Accumulated(NamedTuple):
    stats: Stats
    error: float | None


@dataclass
class FreeRun:
    """`unobserved` has the port's outputs from its run without hooks, by their paths."""

    root: Call
    unobserved: dict[str, Stored]
    errors: dict[Call, Accumulated] = field(default_factory=dict)
    # Those of them that are further from the reference than the ones that were checked module by module.
    worse: dict[Slot, Stored] = field(default_factory=dict)
    # The calls that give NaN or infinity where the reference is finite, and the first such reference.
    overflowed: set[Call] = field(default_factory=set)
    first_overflow: tuple[Slot, Array, Array] | None = None

    def run(self, inputs: Inputs, weights: list[Weight]) -> None:
        self._calls = {(x.module, x.number): x for x in self.root.finished()}
        self._counts: Counter[Module] = Counter()
        outputs = {x: self.unobserved.get(x.port_path) for x in self.root.outputs.values() if x.port}
        self.worse = {
            slot: x for slot, x in outputs.items() if x and x is not slot.port and x.shape == slot.shape
        }
        _run_wide(self.root, inputs, weights, self._intercept)

    def _intercept(self, module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = self._calls.get((module, self._counts[module]))
        self._counts[module] += 1
        with InFloat64() if call is self.root else torch.no_grad():
            output = run(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            tensors = leaves(output)
            for path, slot in call.outputs.items() if call else ():
                if slot.port and path in tensors and tensors[path].shape == slot.shape:
                    self._measure(slot, slot.port, tensors[path])
        return output

    def _measure(self, slot: Slot, port: Stored, tensor: Tensor) -> None:
        actual, expected = port.array(), as_array(tensor)
        if slot in self.worse and _is_as_near(self.worse[slot].array(), actual, expected):
            self.worse.pop(slot)
        if port.is_float and not np.isfinite(actual).all():
            is_masked = (expected.real < MASKED_BELOW) & (actual.real < 0)
            if (np.isfinite(expected) & ~np.isfinite(actual) & ~is_masked).any():
                self.first_overflow = self.first_overflow or (slot, actual, expected.copy())
                self.overflowed.add(slot.call)
        if slot is slot.call.main_output:
            stats = judge(actual, expected, [NoCheck()], {}).stats
            self.errors[slot.call] = Accumulated(stats, relative_error(actual, expected))


def _run_wide(root: Call, inputs: Inputs, weights: list[Weight], interceptor: Interceptor) -> Any:
    # Parameters are widened as they are used, so that no copy of the whole model is held.
    buffers = {x: _widened(x.own.detach()).clone() for x in weights if not x.is_parameter}
    with installed(buffers):
        return run_reference(root.module, inputs, interceptor, torch.float64)


def spread_of_masked_rows(root: Call, inputs: Inputs, weights: list[Weight]) -> Slot | None:
    """An output of the model that wholly masked rows change in a larger share than they have of all rows."""

    def outputs(rows: MaskedRows) -> dict[str, Tensor]:
        def intercept(module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if module is not root.module:
                return run(*args, **kwargs)
            with InFloat64(), rows:
                return run(*args, **kwargs)

        return leaves(_run_wide(root, inputs, weights, intercept))

    rows = MaskedRows("zero")
    first, second = outputs(rows), outputs(MaskedRows("equal"))
    for path, x in first.items():
        changed = int((~x.isclose(second[path], equal_nan=True)).sum())
        if changed and changed / x.numel() > rows.share:
            return root.outputs[path]
    return None


def _is_as_near(other: Array, actual: Array, expected: Array) -> bool:
    with np.errstate(all="ignore"):
        first, second = (
            np.abs(np.where(widen(x) == expected, 0, widen(x) - expected)) for x in (actual, other)
        )
    return bool(
        np.linalg.norm(second) <= _RERUN_MARGIN * np.linalg.norm(first)
        and second.max(initial=0) <= 2 * _RERUN_MARGIN * first.max(initial=0)
    )


class InFloat64(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        args, options = tree_map_only(Tensor, _widened, (args, options or {}))
        result = function(*args, **options)
        return _widened(result) if isinstance(result, Tensor) else result


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if is_wide_float(tensor) else tensor
