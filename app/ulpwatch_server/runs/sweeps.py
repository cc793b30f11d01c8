"""The points of one case: which keys vary, and what a set of its failures has in common."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ulpwatch_server.runs.entries import Entry, Value

ABSENT = "none"
_LISTED = 6
_TILES = tuple(2**power for power in range(1, 11))


@dataclass(frozen=True)
class Sweep:
    name: str
    entries: list[Entry]

    @cached_property
    def keys(self) -> dict[str, list[Value]]:
        """Those that take more than one value, with their values in order."""
        points = [entry.point for entry in self.entries] if len(self.entries) > 1 else []
        names = sorted(set().union(*points))
        values = {name: {point.get(name, ABSENT) for point in points} for name in names}
        # A client's crash has no dtype, which is not another dtype.
        return {name: in_order(taken) for name, taken in values.items() if len(taken - {"unknown"}) > 1}

    @cached_property
    def judged(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.broken or entry.status == "passed"]

    def shared_by(self, members: Sequence[Entry]) -> list[str]:
        """Phrases that together pick exactly these points. Where none do, the bounds that they keep to."""
        own = {key: values_of(key, members) for key in self.keys}
        bounds = {key: values for key, values in own.items() if values != values_of(key, self.judged)}
        phrases = [describe_values(key, values, self.keys[key]) for key, values in bounds.items()]
        inside = [entry for entry in self.entries if all(_holds(entry, bounds))]
        if len(inside) == len(members):
            free = [key for key in self.keys if len(own[key]) == len(self.keys[key])]
            # A client that posts only failures may have run only those, as `pytest --last-failed` does.
            whole = members[0].judged_by == "worker" or len(members) < len(self.entries)
            return phrases + ([f"at every {', '.join(free)}"] if free and whole else [])
        if len(set(inside).intersection(self.judged)) == len(members):
            return phrases
        return self._alternatives(members) or ([f"only where {' and '.join(phrases)}"] if phrases else [])

    def _alternatives(self, members: Sequence[Entry]) -> list[str]:
        """As in "M = 17 or N = 17", where each is enough."""
        others = set(self.entries).difference(members)
        enough = {key: set(values) - values_of(key, others) for key, values in self.keys.items()}
        enough = {key: values for key, values in enough.items() if values}
        if not all(any(_holds(entry, enough)) for entry in members):
            return []
        return [" or ".join(describe_values(key, values, self.keys[key]) for key, values in enough.items())]


def _holds(entry: Entry, conditions: Mapping[str, set[Value]]) -> Iterator[bool]:
    return (entry.point.get(key, ABSENT) in values for key, values in conditions.items())


def sweeps_of(entries: Iterable[Entry]) -> dict[str, Sweep]:
    families = defaultdict(list)
    for entry in entries:
        families[entry.family].append(entry)
    return {name: Sweep(name, members) for name, members in families.items()}


def values_of(key: str, entries: Iterable[Entry]) -> set[Value]:
    return {entry.point.get(key, ABSENT) for entry in entries}


def in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: (isinstance(value, str), value))


def describe_values(key: str, own: set[Value], tried: Collection[Value]) -> str:
    """A rule is named only if it picks exactly these values out of those tried."""
    ordered, everything = in_order(own), in_order(tried)
    sizes = [value for value in everything if isinstance(value, int)]
    if len(own) > 2 and len(sizes) == len(everything):
        if rule := _tile_rule(own, sizes):
            return f"{key} {rule}"
        if ordered == everything[-len(own) :]:
            return f"{key} ≥ {ordered[0]}"
        if ordered == everything[: len(own)]:
            return f"{key} ≤ {ordered[-1]}"
    others = [value for value in everything if value not in own]
    if len(own) > _LISTED >= len(others):
        return f"{key} ≠ {_listed(others)}"
    return f"{key} = {_listed(ordered)}"


def _tile_rule(own: set[Value], sizes: Sequence[int]) -> str | None:
    """The largest tile that fits: with sizes 16, 17, 32 and 33, the tile is not 2."""
    for tile in reversed(_TILES):
        ragged = {size for size in sizes if size % tile}
        if own == ragged:
            return f"not a multiple of {tile}"
        if own == {size for size in ragged if size > tile} and any(size % tile == 0 for size in sizes):
            return f"above {tile} and not a multiple of it"
    return None


def _listed(values: Sequence[Value]) -> str:
    if len(values) <= _LISTED:
        return ", ".join(map(str, values))
    return f"{', '.join(map(str, values[: _LISTED - 2]))} … {values[-1]} ({len(values):,} values)"
