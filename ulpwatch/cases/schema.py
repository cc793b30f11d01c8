"""A case as users write it, in JSON for the API and in TOML for a suite. docs/cases.md describes each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, model_validator

from ulpwatch.cases.fields import (
    Dim,
    DTypeName,
    Extents,
    FileFree,
    GeneratorName,
    Identifier,
    IntegerOrText,
    Label,
    SweptDType,
    TensorId,
)
from ulpwatch.cases.kernel import Kernel
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_TIMEOUT_S
from ulpwatch.ops.precision import Precision
from ulpwatch.validation import AnyCase, Finite, Model


class Input(FileFree):
    """Generated (`shape`), literal (`values`) or uploaded (`tensor`)."""

    shape: Extents | None = None
    dtype: DTypeName | None = None
    strides: Extents | None = None
    init: GeneratorName | None = None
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
