"""Pairs the reference's parameters and buffers with the port's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ulpwatch.models.modules import is_wide_float, joined, named_modules, replaced, same_values
from ulpwatch.models.recording import Recording, renamed

_STATE_ERROR = 0.1


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer of the reference, under one of its names."""

    name: str
    module_name: str
    # The dict in which the module holds it, and the key in that.
    holder: dict[str, Any] = field(repr=False)
    key: str
    is_parameter: bool
    # The reference's values in the port's dtype.
    tensor: Tensor = field(repr=False)
    own: Tensor = field(repr=False)
    # The port's own, if it has one of that shape and kind.
    port: Tensor | None = field(repr=False)
    differs: bool
    # Whether the port's module is of another class, which may lay the same weights out in another way.
    has_other_class: bool

    @property
    def is_inexact(self) -> bool:
        """Whether the port may have rounded it in another way, or folded it into other weights."""
        return self.port is None or self.differs


def pair_weights(reference: Module, recording: Recording) -> list[Weight]:
    weights = []
    # A port that was cast to 16 bits may have widened some modules again.
    narrow = {
        x.dtype for module in recording.modules.values() for x in module.parameters(False) if x.itemsize == 2
    }
    for module, module_name in named_modules(reference).items():
        other = recording.modules.get(module_name)
        for holder in (module._parameters, module._buffers, vars(module)):
            for key, own in ((key, x) for key, x in holder.items() if isinstance(x, Tensor)):
                name, port = joined(module_name, key), getattr(other, key, None)
                port = port if _is_alike(port, own) else None
                is_state = name in recording.state
                differs = port is not None and not (
                    _is_rounded(port, own, narrow) or (is_state and _is_near(port, own))
                )
                weight = Weight(
                    name,
                    module_name,
                    holder,
                    key,
                    is_parameter=holder is module._parameters,
                    tensor=_in_port_dtype(own, port, recording.dtype)
                    if port is None or differs
                    else port.detach(),
                    own=own,
                    port=port,
                    differs=differs,
                    has_other_class=type(other) is not type(module),
                )
                weights.append(weight)
    return weights


def names_by_weights(model: Any, reference: Module, names: Mapping[str, str]) -> dict[str, str]:
    """Further `names`, for innermost modules that pair with nothing by name but hold the same parameters."""
    own = {module: renamed(name, names)[0] for module, name in named_modules(model).items()}
    theirs = named_modules(reference)
    spare, lacking = _unpaired(own, set(theirs.values())), _unpaired(theirs, set(own.values()))
    pairs = [(x, y) for x in spare for y in lacking if _holds_same(x, y)]
    # Constant weights, such as a new norm's, fit many.
    counts, own_names = Counter(x for pair in pairs for x in enumerate(pair)), named_modules(model)
    return {own_names[x]: theirs[y] for x, y in pairs if counts[0, x] == counts[1, y] == 1}


def _unpaired(modules: Mapping[Module, str], others: set[str]) -> list[Module]:
    return [x for x, name in modules.items() if name not in others and x._parameters and not x._modules]


def _holds_same(port: Module, own: Module) -> bool:
    """Only within a class, since another may do other work with them."""
    first, second = dict(port.named_parameters()), dict(own.named_parameters())
    if type(port) is not type(own) or not first or first.keys() != second.keys():
        return False
    pairs = [(x.detach(), second[key].detach()) for key, x in first.items()]
    # A few values rule out nearly all pairs.
    return all(_is_alike(x, y) for x, y in pairs) and all(
        _is_rounded(x.flatten()[:count], y.flatten()[:count], set()) for count in (8, None) for x, y in pairs
    )


@contextmanager
def installed(tensors: dict[Weight, Tensor]) -> Iterator[None]:
    """The reference has these tensors as its weights, for a while."""
    with ExitStack() as stack:
        for weight, tensor in tensors.items():
            stack.enter_context(replaced(weight.holder, weight.key, tensor))
        yield


def _is_alike(port: Any, own: Tensor) -> bool:
    """A quantised or packed weight is not. Its module's output then decides."""
    is_plain = type(port) in (Tensor, torch.nn.Parameter) and not port.is_quantized
    return bool(
        is_plain
        and (port.shape, port.is_floating_point()) == (own.shape, own.is_floating_point())
        and (port.itemsize > 1 or port.dtype == own.dtype or not own.is_floating_point())
    )


def _in_port_dtype(own: Tensor, port: Tensor | None, usual: torch.dtype) -> Tensor:
    if port is not None:
        return own.detach().to(port.dtype)
    return own.detach().to(usual if is_wide_float(own) else own.dtype)


def _is_near(port: Tensor, own: Tensor) -> bool:
    """State, such as a cache, holds the error of earlier calls. The port's values are then an input."""
    wanted = own.detach().cpu().double()
    return bool((port.detach().cpu() - wanted).norm() <= _STATE_ERROR * wanted.norm())


def _is_rounded(port: Tensor, own: Tensor, narrow: set[torch.dtype]) -> bool:
    """Whether either is the other, rounded to its dtype or to one of these."""
    own = own.detach().to(port.device)
    if not own.is_floating_point():
        return same_values(port, own)
    if any(same_values(port, own.to(x).to(port.dtype)) for x in (port.dtype, *narrow)):
        return True
    return port.dtype != own.dtype and same_values(port.to(own.dtype), own)
