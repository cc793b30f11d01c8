"""The base class of every schema, and readable messages for Pydantic's validation errors."""

import unicodedata
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from ulpwatch.errors import InputError, unknown
from ulpwatch.limits import (
    MAX_NAME_LENGTH,
)


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise InputError(f"expected a number, got {value}")
    return value


NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_no_boolean)]
Finite = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_boolean)]
# As StrictInt, but it takes NumPy's integers too.
Whole = Annotated[
    StrictInt, BeforeValidator(lambda x: int(x) if isinstance(x, Integral) and not isinstance(x, bool) else x)
]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _single_line(text: str) -> str:
    if not text.strip() or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in text):
        raise InputError("expected one line of text, with no control characters")
    return text


Label = Annotated[str, Field(max_length=MAX_NAME_LENGTH), AfterValidator(_single_line)]


class Model(BaseModel):
    """Immutable, and refuses keys that it does not know: a misspelt key must not loosen a check."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                context = {"key": printable_key(key), "text": unknown("key", key, cls.model_fields)}
                raise PydanticCustomError("unknown_key", "{text}", context)
        return data

    @classmethod
    def parse(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise as_input_error(error.errors()[0]) from None


def printable_key(key: object) -> str:
    """A user's key as part of a field's path: short, and in ASCII."""
    return f"{key!a:.100}".strip("'")


def as_input_error(detail: Mapping[str, Any]) -> InputError:
    """Turns one entry of a ValidationError into an InputError that names the field."""
    context = detail.get("ctx", {})
    location = list(detail["loc"])
    message = detail["msg"].removeprefix("Value error, ")
    cause = context.get("error")
    if isinstance(cause, InputError):
        separator = "." if location and cause.field and not cause.field.startswith("[") else ""
        return InputError(cause.message, _field_path(location) + separator + cause.field)
    if detail["type"] == "unknown_key":
        location.append(context["key"])
    elif detail["type"] == "missing":
        message = "this key is required"
    elif detail["type"] != "value_error" and isinstance(detail.get("input"), str | int | float):
        message += f", got {detail['input']!r:.60}"
    return InputError(message, _field_path(location))


def _field_path(location: Sequence[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")
