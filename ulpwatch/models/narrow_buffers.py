"""Finds a buffer that 16 bits cannot hold, such as rotary frequencies, which `.bfloat16()` rounds too.

A port may round its weights. But here one rounding moves a module's result far more than all others together,
and the port could have kept that buffer wide.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ulpwatch.models.accumulated import InFloat64
from ulpwatch.models.calls import Call, Slot
from ulpwatch.models.recording import Recording
from ulpwatch.models.replay import Operand, Replay, array_of
from ulpwatch.models.verdicts import Judge, Verdict, Verdicts, describe, failed, relative_error
from ulpwatch.models.weights import Weight
from ulpwatch.report.model import Finding
from ulpwatch.tensors.convert import as_array, as_torch
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tracing.steps import UnmodelledError
from ulpwatch.tracing.torch_tensors import plain_ops

# How many times larger than the other roundings' effect the buffer's must be.
_MAGNIFIED = 8
# On a small tensor, one draw of the other roundings may have little effect by chance.
_DRAWS = 6


def blame_narrow_buffers(verdicts: Verdicts, judge: Judge, recording: Recording) -> None:
    for call, verdict in verdicts.items():
        buffers = [x for x in verdict.weights if _is_narrowed(x, recording)]
        if buffers and verdict.report:
            # The reference's code need not run in float64.
            with suppress(UnmodelledError, RuntimeError, TypeError):
                verdicts[call] = _judged(verdict, buffers, _Effects(call, judge), recording.dtype)


def _is_narrowed(weight: Weight, recording: Recording) -> bool:
    if weight.is_parameter or weight.name in recording.state or not weight.own.is_floating_point():
        return False
    is_narrow = _unit(weight.tensor.dtype, recording.dtype) and not weight.differs
    return bool(is_narrow and not weight.tensor.to(weight.own).equal(weight.own))


def _unit(*dtypes: torch.dtype) -> float:
    """The typical relative error of a rounding to the coarsest of those with 16 bits, or 0."""
    return max((torch.finfo(x).eps / 4 for x in dtypes if x.is_floating_point and x.itemsize == 2), default=0)


def _judged(verdict: Verdict, buffers: list[Weight], effects: "_Effects", dtype: torch.dtype) -> Verdict:
    rounded = effects.results({})
    for buffer in buffers:
        held, own = buffer.tensor.cpu().double(), buffer.own.detach().cpu().double()
        halfway, exact = (effects.results({buffer: x}) for x in ((held + own) / 2, own))
        for slot in rounded.keys() & halfway.keys() & exact.keys():
            assert slot.port
            # A jump, as of an argmin at a tie, shows in only one half of the way.
            with np.errstate(invalid="ignore"):
                steady = 2 * np.fmin(abs(halfway[slot] - rounded[slot]), abs(exact[slot] - halfway[slot]))
            effect = _error(exact[slot] + np.nan_to_num(steady, posinf=0), exact[slot])
            if effect <= _MAGNIFIED * _unit(buffer.tensor.dtype, dtype):
                continue
            draws = (effects.results(effects.jittered(buffer, seed)) for seed in range(_DRAWS))
            usual = max(_error(exact[slot] + x[slot] - rounded[slot], exact[slot]) for x in draws)
            # Dumps do not show the buffer, so the output must show that it was rounded.
            error = _error(slot.port.array(), exact[slot])
            if effect > _MAGNIFIED * usual and error > _error(slot.port.array(), rounded[slot]):
                tensor = describe(slot, verdict.call)
                message = (
                    f"The buffer {buffer.name} is rounded to 16 bits, which puts {tensor} off by "
                    f"{error:.2%}, far more than any other rounding. Keep it in float32."
                )
                return replace(failed(verdict, Finding("low_precision", message)), own_error=error)
    return verdict


def _error(actual: Array, expected: Array) -> float:
    return relative_error(actual, expected) or 0.0


class _Effects:
    """Runs a call's own code in float64, with some operands changed."""

    def __init__(self, call: Call, judge: Judge) -> None:
        self._replay = Replay(call, judge.weights, judge.opened)
        self._operands = {x: as_torch(array_of(x)) for x in self._replay.probe().operands}

    def results(self, changed: Mapping[Operand, Tensor]) -> dict[Slot, Array]:
        operands = {
            x: tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
            for x, tensor in {**self._operands, **changed}.items()
        }
        with plain_ops(), torch.no_grad(), InFloat64():
            results = self._replay.results(operands)
        return {slot: as_array(x) for slot, x in results.items() if x is not None and x.is_floating_point()}

    def jittered(self, apart_from: Weight, seed: int) -> dict[Operand, Tensor]:
        """The other 16-bit operands, each off by a typical rounding."""
        random = torch.Generator().manual_seed(seed)
        return {
            x: tensor.double() * (1 + unit * torch.randn(tensor.shape, generator=random))
            for x, tensor in self._operands.items()
            if x is not apart_from and (unit := _unit(tensor.dtype))
        }
