"""A case's `kernel`. docs/backends.md describes each key."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ulpwatch.backends import BACKENDS
from ulpwatch.cases.fields import (
    Argument,
    FileFree,
    Flags,
    Identifier,
)
from ulpwatch.errors import InputError, unknown
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_SOURCE_LENGTH
from ulpwatch.validation import AnyCase


class Kernel(FileFree):
    backend: Annotated[str, AnyCase]
    source: Annotated[str, Field(max_length=MAX_SOURCE_LENGTH)] | None = None
    entry: Identifier | None = None
    args: Annotated[list[Argument], Field(max_length=256)] | None = None
    flags: Flags | None = None
    framework: Annotated[Literal["numpy"], AnyCase] | None = None
    device: Annotated[Literal["cpu"], AnyCase] | None = None

    @model_validator(mode="after")
    def _fits_its_backend(self) -> Self:
        if self.backend not in BACKENDS:
            raise InputError(unknown("backend", self.backend, BACKENDS), "backend")
        backend, given = BACKENDS[self.backend], self.given()
        for key in backend.required:
            if key not in given:
                raise InputError(f"the {backend.name} backend needs this key", key)
        for key in given:
            if key not in ("backend", *backend.required, *backend.optional):
                raise InputError(f"the {backend.name} backend does not take this key", key)
        return self

    def given(self) -> Json:
        return self.model_dump(exclude_none=True)
