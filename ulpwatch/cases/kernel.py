"""A case's `kernel`. docs/backends.md describes each key."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from ulpwatch.backends import BACKENDS
from ulpwatch.backends.base import Backend
from ulpwatch.backends.keys import as_list
from ulpwatch.cases.expressions import evaluate
from ulpwatch.cases.fields import Argument, FileFree, Flags, Label
from ulpwatch.errors import InputError, unknown, within
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_SOURCE_LENGTH
from ulpwatch.validation import AnyCase, printable_key

# Drivers take 32-bit sizes, and a larger one must not wrap round.
_MAX_LAUNCH_SIZE = 2**32 - 1


class Kernel(FileFree):
    """The keys that backends share. Each backend adds its own, such as `grid` or `device`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    backend: Annotated[str, AnyCase]
    source: Annotated[str, Field(max_length=MAX_SOURCE_LENGTH)] | None = None
    entry: Label | None = None
    args: Annotated[list[Argument], Field(max_length=256)] | None = None
    flags: Flags | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        """Replaces the base's check, since the backend decides which keys are known."""
        if isinstance(data, Mapping) and "backend" not in data:
            for key in data:
                if "'backend'?" in (message := unknown("key", key, ["backend"])):
                    raise InputError(message, printable_key(key))
        return data

    @model_validator(mode="after")
    def _fits_its_backend(self) -> Self:
        if self.backend not in BACKENDS:
            raise InputError(unknown("backend", self.backend, BACKENDS), "backend")
        backend, given = BACKENDS[self.backend], self.given()
        known = ("backend", *backend.required, *backend.optional)
        for key in given:
            if key not in known:
                message = f"the {backend.name} backend does not take this key: {unknown('key', key, known)}"
                raise InputError(message, printable_key(key))
        for key in backend.required:
            if key not in given:
                raise InputError(f"the {backend.name} backend needs this key", key)
        for key, expressions in self._size_expressions().items():
            if not all(
                type(size) is int or (type(size) is str and size.isprintable()) for size in expressions
            ):
                raise InputError(f"expected integers or integer expressions, got {given[key]!r:.60}", key)
        if backend.check:
            backend.check(given)
        return self

    def given(self) -> Json:
        return self.model_dump(exclude_none=True)

    @property
    def route(self) -> str:
        """What a worker must have to run this kernel."""
        backend: Backend = BACKENDS[self.backend]
        return backend.route(self.given()) if backend.route else backend.name

    def launch_sizes(self, names: Mapping[str, int]) -> dict[str, list[int]]:
        sizes = {}
        for key, expressions in self._size_expressions().items():
            with within(key):
                sizes[key] = [_launch_size(expression, names) for expression in expressions]
        return sizes

    def _size_expressions(self) -> dict[str, list[Any]]:
        given = self.given()
        return {key: as_list(given[key]) for key in BACKENDS[self.backend].sizes if key in given}


def _launch_size(expression: int | str, names: Mapping[str, int]) -> int:
    size = evaluate(expression, names)
    if not 0 <= size <= _MAX_LAUNCH_SIZE:
        raise InputError(f"{expression!r} is {size}, but a launch size is from 0 to {_MAX_LAUNCH_SIZE}")
    return size
