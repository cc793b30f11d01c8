"""A case as users write it, in JSON for the API and in TOML for a suite.

docs/reference/suites.md describes each key, and docs/reference/backends.md those of a kernel.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, StrictInt, model_validator

from ulpwatch.backends import BACKENDS, project
from ulpwatch.backends.base import Backend, as_list
from ulpwatch.cases.fields import (
    Argument,
    Dim,
    Extents,
    FileFree,
    Flags,
    GeneratorName,
    HardValues,
    Identifier,
    IntegerOrText,
    ProjectName,
    SweptDType,
    TensorId,
    Tiles,
    Variables,
    evaluate,
    snake_case,
)
from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError, unknown, within
from ulpwatch.inputs.generators import parse_literal, reshape_literal
from ulpwatch.jsonable import Json
from ulpwatch.limits import (
    DEFAULT_JUDGING_TIME_S,
    LEAST_JUDGING_TIME_S,
    MAX_PARTS,
    MAX_REPEATS,
    MAX_SOURCE_LENGTH,
    MAX_TIMEOUT_S,
)
from ulpwatch.report.schema import DTypeName
from ulpwatch.rules.base import Mode
from ulpwatch.scan.listing import LogLength
from ulpwatch.scan.sampling import Selection
from ulpwatch.tensors.dtypes import Array, DType, Shape
from ulpwatch.validation import AnyCase, Finite, Label, Model, printable_key

# The backend and route of a case whose output was computed elsewhere.
NO_BACKEND = "external"

# Drivers take 32-bit sizes, and a larger one must not wrap round.
_MAX_LAUNCH_SIZE = 2**32 - 1
BoundsCheck = Annotated[
    Literal["nan", "disable", "guard_page_front", "guard_page_back", "guard_page_all"],
    BeforeValidator(snake_case),
]


class Kernel(FileFree):
    """The keys that backends share. Each backend adds its own, such as `grid` or `device`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    backend: Annotated[str, AnyCase]
    source: Annotated[str, Field(max_length=MAX_SOURCE_LENGTH)] | None = None
    entry: Label | None = None
    args: Annotated[list[Argument], Field(max_length=256)] | None = None
    flags: Flags | None = None
    env: Variables | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        """Replaces the base class's check, since the backend decides which keys are known."""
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
        known = ("backend", "env", *backend.required, *backend.optional)
        known += project.KEYS if backend.language else ()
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
        if backend.language:
            project.check_project(given)
        if backend.check:
            backend.check(given)
        return self

    def given(self) -> Json:
        """The keys that the user gave, as a backend receives them."""
        # `files` is long, and every point of a sweep asks several times, so it is not copied.
        files = self.__pydantic_extra__.get("files")
        return self.model_dump(exclude_none=True, exclude={"files"}) | (
            {} if files is None else {"files": files}
        )

    @property
    def file_ids(self) -> list[str]:
        """The uploads that hold its project's files."""
        return [x["tensor"] for x in self.given().get("files", [])] if BACKENDS[self.backend].language else []

    @property
    def route(self) -> str:
        """The capability that a worker needs to run this kernel, such as `c` or `cuda`."""
        backend: Backend = BACKENDS[self.backend]
        return backend.route(self.given()) if backend.route else backend.name

    def launch_sizes(self, names: Mapping[str, int]) -> dict[str, list[int]]:
        """Evaluates the keys that hold sizes, such as CUDA's `grid` and `block`."""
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

    def literal(self, dtype: DType, shape: Shape | None) -> Array:
        """The tensor that `values` spells out. It is parsed once, however many points of a sweep use it."""
        if dtype not in self._literals:
            self._literals[dtype] = parse_literal(self.values, dtype, None)
        return reshape_literal(self._literals[dtype], shape)

    @cached_property
    def _literals(self) -> dict[DType, Array]:
        return {}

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


class Node(Model):
    """One op of a graph. Its inputs name the case's inputs or earlier nodes."""

    name: Identifier
    op: Annotated[str, AnyCase] | None = None
    reference: Kernel | None = None
    params: Json = Field(default_factory=dict)
    inputs: dict[Identifier, Identifier]
    output: Output = Field(default_factory=Output)
    kernel: Kernel
    checks: list[Json] | None = None
    precision: Precision | None = None

    @model_validator(mode="after")
    def _has_one_reference(self) -> Self:
        if (self.op is None) == (self.reference is None):
            raise InputError("give either an `op` or a `reference`")
        return self


class GroupEntry(Model):
    """One problem of a group. It gives only what differs from its case."""

    dims: dict[Identifier, StrictInt] = Field(default_factory=dict)
    params: Json = Field(default_factory=dict)
    inputs: dict[Identifier, Input] = Field(default_factory=dict)
    actual: Input | None = None


class Case(Selection):
    """One thing to verify. A list in `dims`, `params` or `dtype` sweeps."""

    format: Literal[1] = 1
    name: Label
    op: Annotated[str, AnyCase] | None = None
    reference: Kernel | None = None
    reference_dtype: DTypeName | None = None
    backward: bool = False
    dtype: SweptDType | None = None
    params: Json = Field(default_factory=dict)
    dims: dict[Identifier, Dim] = Field(default_factory=dict)
    inputs: dict[Identifier, Input] = Field(default_factory=dict)
    output: Output = Field(default_factory=Output)
    outputs: Annotated[dict[Identifier, Output], Field(min_length=1, max_length=MAX_PARTS)] | None = None
    kernel: Kernel | None = None
    nodes: Annotated[list[Node], Field(min_length=1, max_length=MAX_PARTS)] | None = None
    use_cpu_result: bool = False
    group: Annotated[list[GroupEntry], Field(min_length=1, max_length=MAX_PARTS)] | None = None
    actual: Input | None = None
    expected: Input | None = None
    bound: Input | None = None
    checks: list[Json] | None = None
    precision: Precision = Field(default_factory=Precision)
    edge_shapes: dict[Identifier, Tiles] = Field(default_factory=dict)
    hard_values: HardValues | None = None
    repeat: Annotated[StrictInt, Field(ge=1, le=MAX_REPEATS)] = 1
    shrink: bool = False
    bounds_check: BoundsCheck = "nan"
    guard_mode: Mode = "strict"
    log_differences: bool = False
    max_log_elements: LogLength = 10
    device: Label | None = None
    seed: IntegerOrText | None = None
    timeout_s: Annotated[float, Field(gt=0, le=MAX_TIMEOUT_S)] = 60

    @model_validator(mode="before")
    @classmethod
    def _is_not_judged_yet(cls, data: Any) -> Any:
        if isinstance(data, dict) and "report" in data:
            raise InputError(
                "a case that was judged elsewhere has nothing to run; post it with `ulpwatch import`",
                "report",
            )
        return data

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.nodes:
            for entry in self.group or [GroupEntry()]:
                if (self.kernel is None) == ((entry.actual or self.actual) is None):
                    raise InputError(
                        "give either a `kernel` to run, or the `actual` tensor computed elsewhere"
                    )
            if [self.op, self.reference, self.expected].count(None) != 2 or (self.kernel and self.expected):
                raise InputError(
                    "give an `op` or a `reference`; a case with no kernel may give `expected` instead"
                )
        if self.backward and not (
            self.kernel and self.traces and self.references[0].route.startswith("torch")
        ):
            raise InputError(
                "a backward pass needs a `kernel`, and a Python `reference` whose `framework` is 'torch'",
                "backward",
            )
        if self.group and not self.op:
            raise InputError("a group is several problems of one `op`", "group")
        for key in self._keys_without_effect():
            if key in self.model_fields_set and getattr(self, key) != Case.model_fields[key].get_default(
                call_default_factory=True
            ):
                raise InputError("this key would have no effect in this kind of case", key)
        return self

    def _keys_without_effect(self) -> Iterator[str]:
        """The keys that this kind of case ignores. Setting one is an error, so that none is lost unseen."""
        if self.nodes:
            yield from ("op", "reference", "params", "output", "outputs", "kernel", "group")
            yield from ("actual", "expected", "bound", "elements_to_validate")
            return
        yield "use_cpu_result"
        if self.expected:
            yield from ("inputs", "params", "precision")
        if not self.kernel:
            yield from ("output", "outputs", "bounds_check", "guard_mode", "repeat", "shrink")
        yield from ["bound"] if self.op else []
        yield from ["output"] if self.outputs else []
        yield from [] if self.reference else ["reference_dtype"]

    @property
    def judging_time_s(self) -> float:
        """The time for one launch's inputs, reference, scan and diagnosis, which are slower than a kernel."""
        given = "timeout_s" in self.model_fields_set
        return max(self.timeout_s, LEAST_JUDGING_TIME_S) if given else DEFAULT_JUDGING_TIME_S

    @property
    def traces(self) -> bool:
        """Whether its own reference is a function that can be traced, so that `auto` has a tolerance."""
        is_python = self.reference is not None and self.reference.backend == "python"
        return is_python and self.reference_dtype in (None, "float64")

    @property
    def given_tensors(self) -> dict[str, Input]:
        """Whichever of `actual`, `expected` and `bound` the case supplies."""
        tensors = {"actual": self.actual, "expected": self.expected, "bound": self.bound}
        return {role: tensor for role, tensor in tensors.items() if tensor}

    @property
    def tensors(self) -> list[Input]:
        grouped = [x for entry in self.group or [] for x in (*entry.inputs.values(), entry.actual) if x]
        return [*self.inputs.values(), *self.given_tensors.values(), *grouped]

    @property
    def tensor_ids(self) -> set[str]:
        return {tensor.tensor for tensor in self.tensors if tensor.tensor}

    @property
    def upload_ids(self) -> set[str]:
        """The ids of its uploaded tensors, and of its kernels' and references' files."""
        return self.tensor_ids.union(*(kernel.file_ids for kernel in self.kernels + self.references))

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels under test: the case's own, or those of its nodes."""
        return [each.kernel for each in self._self_and_nodes if each.kernel]

    @property
    def references(self) -> list[Kernel]:
        return [each.reference for each in self._self_and_nodes if each.reference]

    @property
    def _self_and_nodes(self) -> "list[Case | Node]":
        return [self, *(self.nodes or [])]


class RunLabels(Model):
    project: ProjectName
    commit: Label | None = None
    branch: Label | None = None
    device: Label | None = Field(None, description="The label for cases that have none.")


def route_of(case: Case) -> str:
    """The one capability that a worker needs for a case. A worker with a rarer one has Python and C too."""
    routes = {kernel.route for kernel in case.kernels + case.references} or {NO_BACKEND}
    for common in ("python", "c", "torch"):
        routes = routes - {common} or routes
    if len(routes) > 1:
        raise InputError(f"one worker runs a whole case, so it cannot mix {' and '.join(sorted(routes))}")
    return routes.pop()
