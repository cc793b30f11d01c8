"""Finds the port's call for one of the reference's, since a port may call a module in another order.

No choice can hide a fault: the parent is still judged on what it gave that call, and on what it made of the
result.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ulpwatch.models.modules import SCALARS, leaves
from ulpwatch.models.recording import PortCall, Stored
from ulpwatch.tensors.dtypes import MASKED_BELOW

# How many of a module's waiting calls are compared. A recurrent cell has thousands.
_LOOKAHEAD = 64
# A later call is taken only if its arguments are this near, and this many times nearer than the next call's.
_NEAR, _NEARER = 0.1, 4


class WaitingCalls:
    def __init__(self, calls: Mapping[str, list[PortCall | None]]) -> None:
        self._calls = {name: list(x) for name, x in calls.items()}
        # How far each module's last arguments were from the port's.
        self._drift: dict[str, float] = {}

    def take(self, name: str, arguments: Mapping[str, Any], caller: PortCall | None) -> PortCall | None:
        """`caller` is the port's call within which the reference's is made."""
        waiting = self._calls.get(name)
        if not waiting:
            return None
        # Dumps have no callers, and are numbered as the reference's calls.
        rivals = [x for x in waiting[:_LOOKAHEAD] if x and _is_within(x, caller)]
        chosen = rivals[0] if rivals else waiting[0]
        if len(rivals) > 1:
            self._drift[name], chosen = _likest(rivals, arguments, self._drift.get(name, 0.0))
        waiting.remove(chosen)
        return chosen


def _is_within(call: PortCall, caller: PortCall | None) -> bool:
    return call.parent is not None and (call.parent is caller or _is_within(call.parent, caller))


def _likest(calls: list[PortCall], arguments: Mapping[str, Any], drift: float) -> tuple[float, PortCall]:
    first, *later = calls
    # Rounding builds up, as in a time that a loop adds to, until a later call fits better. It never jumps.
    if (usual := _distance(first, arguments)) <= _NEARER * drift:
        return usual, first
    distance, nearest = min(((_distance(x, arguments), x) for x in later), key=lambda pair: pair[0])
    return (distance, nearest) if distance < min(_NEAR, usual / _NEARER) else (usual, first)


def _distance(call: PortCall, arguments: Mapping[str, Any]) -> float:
    """The largest relative difference among the arguments that both sides pass."""
    port_path = argument_paths(list(arguments), call.names)
    if any(isinstance(x, SCALARS) and call.scalars.get(port_path(k), x) != x for k, x in arguments.items()):
        return math.inf
    pairs = ((call.arguments.get(port_path(path)), x) for path, x in leaves(arguments).items())
    return max((_difference(port, x) for port, x in pairs if port), default=0.0)


def _difference(port: Stored, tensor: Tensor) -> float:
    if port.shape != tensor.shape:
        return math.inf
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    actual, wanted = port.tensor().to(dtype), tensor.to("cpu", dtype)
    # Each port masks with a value of its own.
    masked = (actual.real < MASKED_BELOW) & (wanted.real < MASKED_BELOW)
    error = float(torch.where(masked, 0, actual - wanted).norm())
    size = float(torch.where(masked, 0, wanted).norm())
    return error and (error / size if error < size else math.inf)


def argument_paths(own: list[str], ports: list[str]) -> Callable[[str], str]:
    """From the reference's paths to the port's. Arguments pair by name, or else by position."""
    names = {x: other for x, other in zip(own, ports, strict=False) if x not in ports and other not in own}

    def port_path(path: str) -> str:
        name, dot, rest = path.partition(".")
        return names.get(name, name) + dot + rest

    return port_path
