"""Ops, rules and backends by name: ours, and those that other packages add through entry points."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from ulpwatch.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Entry points are searched only for a name that is not built in, and cannot replace one that is."""

    def __init__(self, group: str, built_in: Mapping[str, T]) -> None:
        self._group = group
        self._loaded = dict(built_in)

    def __getitem__(self, name: str) -> T:
        if name not in self._loaded:
            entry = self._entry_points[name]
            try:
                loaded = entry.load()
                if loaded.name != name:
                    raise ValueError(f"it is named {loaded.name!r}")
            except Exception as error:
                raise InputError(f"the plugin {name!r} ({entry.value}) does not load: {error}") from error
            self._loaded[name] = loaded
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._loaded or name in self._entry_points

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._loaded, *self._entry_points]))

    def __len__(self) -> int:
        return len(self._loaded.keys() | self._entry_points.keys())

    @cached_property
    def _entry_points(self) -> dict[str, "EntryPoint"]:
        from importlib.metadata import entry_points

        return {entry.name.lower(): entry for entry in entry_points(group=self._group)}
