"""The kinds of value that a case is made of."""

import re
import shlex
import unicodedata
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from ulpwatch.errors import InputError, look_up
from ulpwatch.inputs.generators import GENERATORS
from ulpwatch.inputs.hard import HARD_KINDS
from ulpwatch.inputs.patterns import PATTERNS
from ulpwatch.limits import MAX_NAME_LENGTH, MAX_RANK
from ulpwatch.tensors.dtypes import parse_dtype
from ulpwatch.validation import Model


def _single_line(text: str) -> str:
    if not text.strip() or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in text):
        raise InputError("expected one line of text, with no control characters")
    return text


def _matching(pattern: str, description: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise InputError(f"expected {description}, got {text!r:.80}")
        return text

    return AfterValidator(check)


def _is_integer(value: object) -> bool:
    return type(value) is int and abs(value) < 2**64


def _integer_or_text(value: object) -> object:
    if not (_is_integer(value) or (isinstance(value, str) and value.isprintable())):
        raise InputError(f"expected an integer or a line of text, got {value!r:.60}")
    return value


def _argument(value: object) -> object:
    return value if isinstance(value, float) else _integer_or_text(value)


def _dim(value: object) -> object:
    if not all(map(_is_integer, value if isinstance(value, list) else [value])):
        raise InputError(f"expected an integer or a list of integers, got {value!r:.60}")
    return value


def _dtypes(value: object) -> object:
    return [parse_dtype(name).name for name in value] if isinstance(value, list) else parse_dtype(value).name


def _tiles(value: object) -> object:
    tiles = value if isinstance(value, list) else [value]
    if not 0 < len(tiles) <= 16 or not all(type(tile) is int and 0 < tile <= 2**20 for tile in tiles):
        raise InputError(f"expected a tile size from 1 to 2**20, or a list of up to 16, got {value!r:.60}")
    return value


def _hard_kinds(value: object) -> object:
    known = {kind: kind for kind in HARD_KINDS}
    if isinstance(value, bool):
        return list(known) if value else None
    if isinstance(value, list):
        return [look_up("kind of values", kind, known) for kind in value]
    return look_up("kind of values", value, known)


def snake_case(name: object) -> object:
    """Reads Tensile's spelling of a name, such as GuardPageFront."""
    if not isinstance(name, str):
        return name
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()


def _generator(name: str) -> str:
    return look_up("init", snake_case(name), {known: known for known in (*GENERATORS, *PATTERNS, "tosa")})


Label = Annotated[str, Field(max_length=MAX_NAME_LENGTH), AfterValidator(_single_line)]
ProjectName = Annotated[
    str,
    _matching(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", "up to 100 letters, digits, dots, dashes and underscores"),
]
Identifier = Annotated[
    str, _matching(r"[A-Za-z_][A-Za-z0-9_]{0,99}", "a name of letters, digits and underscores")
]
TensorId = Annotated[str, _matching(r"[0-9a-f]{64}", "a tensor id of 64 hexadecimal digits")]
DTypeName = Annotated[str, AfterValidator(_dtypes)]
IntegerOrText = Annotated[Any, PlainValidator(_integer_or_text, json_schema_input_type=int | str)]
Extents = Annotated[list[IntegerOrText], Field(max_length=MAX_RANK)]
GeneratorName = Annotated[str, AfterValidator(_generator)]
Argument = Annotated[Any, PlainValidator(_argument, json_schema_input_type=int | float | str)]
Dim = Annotated[Any, PlainValidator(_dim, json_schema_input_type=int | list[int])]
Tiles = Annotated[Any, PlainValidator(_tiles, json_schema_input_type=int | list[int])]
HardValues = Annotated[Any, PlainValidator(_hard_kinds, json_schema_input_type=bool | str | list[str])]
SweptDType = Annotated[Any, PlainValidator(_dtypes, json_schema_input_type=str | list[str])]
Flags = Annotated[
    list[Label], BeforeValidator(lambda flags: shlex.split(flags) if isinstance(flags, str) else flags)
]


class FileFree(Model):
    @model_validator(mode="before")
    @classmethod
    def _refuse_files(cls, data: Any) -> Any:
        if isinstance(data, dict) and "file" in data:
            raise InputError("only a suite can name a file; send its text, or upload the tensor", "file")
        return data
