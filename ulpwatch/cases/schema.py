"""A case as users write it, in JSON for the API and in TOML for a suite. docs/cases.md describes each key."""

import re
import shlex
import unicodedata
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictInt, model_validator

from ulpwatch.backends import BACKENDS
from ulpwatch.errors import InputError, look_up, unknown
from ulpwatch.inputs.generators import GENERATORS
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_NAME_LENGTH, MAX_RANK, MAX_SOURCE_LENGTH, MAX_TIMEOUT_S
from ulpwatch.ops.precision import Precision
from ulpwatch.tensors.dtypes import parse_dtype
from ulpwatch.validation import AnyCase, Finite, Model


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


def _generator(name: str) -> str:
    look_up("init", name, GENERATORS)
    return name.lower()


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
Argument = Annotated[Any, PlainValidator(_argument, json_schema_input_type=int | float | str)]
Dim = Annotated[Any, PlainValidator(_dim, json_schema_input_type=int | list[int])]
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


class Input(FileFree):
    """Generated (`shape`), literal (`values`) or uploaded (`tensor`)."""

    shape: Extents | None = None
    dtype: DTypeName | None = None
    strides: Extents | None = None
    init: Annotated[str, AfterValidator(_generator)] | None = None
    scale: Finite | None = None
    offset: Finite | None = None
    values: Any = None
    tensor: TensorId | None = None

    @property
    def generated(self) -> bool:
        return self.values is None and self.tensor is None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.values is not None and self.tensor is not None:
            raise InputError("give `values` or `tensor`, not both")
        if self.generated and self.shape is None:
            raise InputError("give `shape` to generate this tensor, or `values`, or an uploaded `tensor`")
        for key in ("init", "scale", "offset"):
            if not self.generated and getattr(self, key) is not None:
                raise InputError("only a generated input takes this key", key)
        return self


class Output(Model):
    dtype: DTypeName | None = None
    shape: Extents | None = None
    strides: Extents | None = None
    row_pad: Annotated[StrictInt, Field(ge=0)] = 0
    alias: Identifier | None = None

    @model_validator(mode="after")
    def _has_one_layout(self) -> Self:
        if (self.strides is not None) + bool(self.row_pad) + bool(self.alias) > 1:
            raise InputError("give only one of `strides`, `row_pad` and `alias`: each decides the layout")
        return self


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


class Case(Model):
    """One thing to verify. A list in `dims`, `params` or `dtype` sweeps."""

    format: Literal[1] = 1
    name: Label
    op: Annotated[str, AnyCase] | None = None
    dtype: SweptDType | None = None
    params: Json = Field(default_factory=dict)
    dims: dict[Identifier, Dim] = Field(default_factory=dict)
    inputs: dict[Identifier, Input] = Field(default_factory=dict)
    output: Output = Field(default_factory=Output)
    kernel: Kernel | None = None
    actual: Input | None = None
    expected: Input | None = None
    bound: Input | None = None
    checks: list[Json] | None = None
    precision: Precision = Field(default_factory=Precision)
    device: Label | None = None
    seed: IntegerOrText | None = None
    timeout_s: Annotated[float, Field(gt=0, le=MAX_TIMEOUT_S)] = 60

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.kernel is None) == (self.actual is None):
            raise InputError(
                "give either a `kernel` to run, or the `actual` tensor that was computed elsewhere"
            )
        if (self.op is None) == (self.expected is None) or (self.kernel and not self.op):
            raise InputError(
                "give an `op` for the reference; only a case with no kernel may give `expected` instead"
            )
        unused = {
            "inputs": not self.op and self.inputs,
            "params": not self.op and self.params,
            "precision": not self.op and self.precision.model_dump(exclude_defaults=True),
            "bound": self.op and self.bound,
            "output": not self.kernel and self.output.model_dump(exclude_defaults=True),
        }
        for key, is_unused in unused.items():
            if is_unused:
                raise InputError("this key would have no effect in this kind of case", key)
        for key, tensor in self.given_tensors.items():
            if tensor.generated:
                raise InputError("give this tensor's `values`, or an uploaded `tensor`", key)
        return self

    @property
    def given_tensors(self) -> dict[str, Input]:
        tensors = {"actual": self.actual, "expected": self.expected, "bound": self.bound}
        return {role: tensor for role, tensor in tensors.items() if tensor}

    @property
    def tensor_ids(self) -> set[str]:
        return {
            tensor.tensor for tensor in (*self.inputs.values(), *self.given_tensors.values()) if tensor.tensor
        }
