"""Finds the tensors in tuples, dicts and lists, and pairs up those of two such structures."""

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from ulpwatch.errors import InputError, MismatchError
from ulpwatch.limits import MAX_NAME_LENGTH

# A longer tuple of plain numbers is a tensor. A report for each would take minutes.
_LONGEST_TUPLE_OF_NUMBERS = 256


class Member(NamedTuple):
    """One tensor of the actual structure, with its counterparts in the other two."""

    actual: object
    expected: object
    bound: object


def leaves(value: object) -> Iterator[Any]:
    """Whatever may be a tensor on a device. Lists of numbers are left out, since they may be long."""
    if isinstance(value, tuple | list):
        is_short_tuple = isinstance(value, tuple) and len(value) <= _LONGEST_TUPLE_OF_NUMBERS
        if is_short_tuple or not (value and isinstance(value[0], int | float)):
            for member in value:
                yield from leaves(member)
    elif isinstance(value, Mapping):
        for member in value.values():
            yield from leaves(member)
    else:
        yield value


def members(actual: object, expected: object, bound: object) -> dict[str, Member]:
    """The pairs of tensors by their paths, such as `0.lse`. Two plain tensors give the one path ""."""
    found: dict[str, Member] = {}
    for path, member in _walk("", Member(actual, expected, bound)):
        if path in found:
            raise InputError(f"two members are both called {path!r}; rename a key")
        found[path] = member
    # Empty structures are compared as empty tensors, whose report says that nothing was judged.
    return found or {"": Member([], [], None)}


def _walk(path: str, member: Member) -> Iterator[tuple[str, Member]]:
    actual, expected, bound = member
    if path and (actual is None or expected is None):
        if actual is not expected:
            raise MismatchError(f"only {'actual' if actual is None else 'expected'} is None", path)
        return
    sequences = isinstance(actual, list | tuple) and isinstance(expected, list | tuple)
    if not any(isinstance(x, Mapping) or (sequences and _has_members(x)) for x in (actual, expected)):
        yield path, member
        return
    if len(path) > MAX_NAME_LENGTH:
        raise InputError("the members are nested too deeply, or contain themselves")
    if isinstance(actual, Mapping) != isinstance(expected, Mapping):
        kinds = f"actual is a {type(actual).__name__}, but expected is a {type(expected).__name__}"
        raise MismatchError(kinds, path)
    actuals, references = _by_key(actual), _by_key(expected)
    for role, own, other in (("actual", actuals, references), ("expected", references, actuals)):
        if alone := [key for key in own if key not in other]:
            raise MismatchError(f"only {role} has the member {alone[0]!r:.100}", path)
    bounds = dict.fromkeys(actuals) if bound is None else _by_key(bound)
    if bounds.keys() != actuals.keys():
        raise InputError("give a bound for each member", "bound")
    for key, value in actuals.items():
        yield from _walk(_joined(path, key), Member(value, references[key], bounds[key]))


def _has_members(sequence: object) -> bool:
    is_short_tuple = isinstance(sequence, tuple) and 0 < len(sequence) <= _LONGEST_TUPLE_OF_NUMBERS
    return is_short_tuple or not _is_numbers(sequence)


def _is_numbers(value: object) -> bool:
    """A number, or nested lists of numbers."""
    if not isinstance(value, list | tuple):
        return isinstance(value, Number | np.generic)
    flat = all(issubclass(kind, Number | np.generic) for kind in set(map(type, value)))
    return flat or all(map(_is_numbers, value))


def _by_key(container: object) -> Mapping[object, object]:
    if isinstance(container, Mapping):
        return container
    return dict(enumerate(container)) if isinstance(container, list | tuple) else {}


def _joined(path: str, key: object) -> str:
    name = str(key) if str(key).strip() and str(key).isprintable() else repr(key)
    return f"{path}.{name}" if path else name
