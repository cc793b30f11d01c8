"""A case that was judged elsewhere, and so needs no worker, with the small tensors that it brings.

docs/reference/http.md describes each key.
"""

import base64
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator, StrictInt, model_validator

from ulpwatch.cases.fields import Identifier, check_document
from ulpwatch.cases.schema import Case
from ulpwatch.errors import ErrorKind, InputError, within
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.report.heatmap import MAX_CELLS_PER_SIDE
from ulpwatch.report.schema import Count, DTypeName, ReportIn, Sizes
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, is_complex
from ulpwatch.tensors.layout import TensorType, flat_piece, folded_shape
from ulpwatch.validation import AnyCase, Label, Model, printable_key

MAX_PACKED_BYTES = 2**20
MAX_MESSAGE_LENGTH = 10_000
# Zeros compress a thousandfold, so the limit on a body says little about what it unpacks to.
MAX_UNPACKED_BYTES_PER_RUN = 2**28


def pack(tensor: Array) -> Json:
    """A small tensor as JSON, in the form that `Packed` reads."""
    data = base64.b64encode(zlib.compress(flat_piece(tensor, ()).tobytes())).decode()
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "data": data}


class Packed(Model):
    """A small tensor inside a JSON document."""

    dtype: DTypeName
    shape: Sizes
    data: str = Field(description="The little-endian, row-major bytes, compressed by zlib, in base64.")

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        if self.type.nbytes > MAX_PACKED_BYTES:
            raise InputError(f"{self.type} is over the limit of {MAX_PACKED_BYTES:,} bytes", "shape")
        return self

    @property
    def type(self) -> TensorType:
        return TensorType(DTYPES[self.dtype], tuple(self.shape))

    def unpack(self) -> Array:
        """Decompresses no more bytes than the shape needs, whatever the data holds."""
        stream, wanted = zlib.decompressobj(), self.type
        try:
            content = stream.decompress(base64.b64decode(self.data), wanted.nbytes + 1)
        except (ValueError, zlib.error) as error:
            raise InputError(f"expected zlib data in base64: {error}", "data") from None
        if len(content) != wanted.nbytes or not stream.eof:
            raise InputError(f"{wanted} needs exactly {wanted.nbytes:,} bytes", "data")
        return np.frombuffer(content, wanted.dtype).reshape(wanted.shape)


class GivenDigests(Model):
    """Each is any text that changes when the thing that it names does."""

    inputs: Label | None = None
    output: Label | None = None
    kernel: Label | None = None
    checks: Label | None = Field(None, description="Of what sets the tolerance and is not in the report.")


class Evidence(Model):
    """What a client keeps of an output. With `row` and `col`, the tensors are a window that starts there."""

    heatmap: Packed | None = None
    actual: Packed | None = None
    expected: Packed | None = None
    row: Count | None = None
    col: Count | None = None

    @property
    def tensors(self) -> dict[str, Packed]:
        given = {"heatmap": self.heatmap, "actual": self.actual, "expected": self.expected}
        return {role: tensor for role, tensor in given.items() if tensor}

    def check_shapes(self, report: ReportIn) -> None:
        if self.heatmap:
            _check_heatmap(self.heatmap, report)
        if not (self.actual or self.expected) and self.row is None and self.col is None:
            return
        if not (self.actual and self.expected) or (self.row is None) != (self.col is None):
            raise InputError("give `actual` with `expected`, and for a window `row` with `col`")
        if self.actual.dtype != report.dtype:
            raise InputError(f"the report's dtype is {report.dtype}", "actual.dtype")
        if is_complex(self.expected.type.dtype) and not is_complex(self.actual.type.dtype):
            raise InputError(f"it is complex, but actual is {report.dtype}", "expected.dtype")
        if self.expected.shape != self.actual.shape or not self._lies_in(self.actual.shape, report.shape):
            raise InputError(f"both must have shape {report.shape}, or be one window into it", "actual.shape")

    def _lies_in(self, size: list[int], shape: list[int]) -> bool:
        if self.row is None or self.col is None:
            return size == shape
        rows, columns = folded_shape(tuple(shape))
        return len(size) == 2 and 0 < size[0] <= rows - self.row and 0 < size[1] <= columns - self.col

    def check_contents(self) -> None:
        for role, packed in self.tensors.items():
            with within(role):
                tensor = packed.unpack()
                with np.errstate(invalid="ignore"):
                    if role == "heatmap" and (tensor < 0).any():
                        raise InputError("a cell cannot be negative", "data")


def _check_heatmap(cells: Packed, report: ReportIn) -> None:
    extents = zip(folded_shape(tuple(report.shape)), report.heatmap.cell_shape, strict=True)
    covering = [extent and -(-length // extent) for length, extent in extents]
    if not (cells.shape == report.heatmap.shape == covering and min(covering) > 0):
        raise InputError("the cells must be those that the report's `heatmap` describes", "heatmap.shape")
    if max(covering) > MAX_CELLS_PER_SIDE or cells.type.dtype not in FORMATS:
        raise InputError(f"expected floats, at most {MAX_CELLS_PER_SIDE} to a side", "heatmap")


class ReportedCase(Model):
    """A `report`, or a bare `status`, from wherever the case was judged."""

    format: Literal[1] = 1
    name: Label
    report: ReportIn | None = None
    status: Annotated[Literal["passed", "failed", "error", "unsupported", "unchecked"], AnyCase] | None = None
    message: Annotated[str, Field(max_length=MAX_MESSAGE_LENGTH)] | None = None
    error_kind: ErrorKind | None = None
    known: Label | None = Field(None, description="Why this failure is expected. It is then a known one.")
    device: Label | None = None
    op: Annotated[Label, AnyCase] | None = None
    dtype: DTypeName | None = None
    dims: dict[Identifier, StrictInt] = Field(default_factory=dict)
    params: Json = Field(default_factory=dict)
    digests: GivenDigests = Field(default_factory=GivenDigests)
    evidence: dict[str, Evidence] = Field(
        default_factory=dict, description='By the name of a part; the report\'s own is under "".'
    )

    @model_validator(mode="before")
    @classmethod
    def _is_storable(cls, data: Any) -> Any:
        check_document(data)
        return _as_json(data) if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _has_one_verdict(self) -> Self:
        if self.report is None and self.status is None:
            raise InputError("give a `report`, or else a `status`", "report")
        if self.report and self.status not in (None, self.report.verdict):
            raise InputError(f"the report says {self.report.verdict!r}", "status")
        if self.report and self.dtype not in (None, self.report.dtype):
            raise InputError(f"the report says {self.report.dtype}", "dtype")
        if self.report and self.message:
            raise InputError("a message stands in for a report; put it in the report's `warnings`", "message")
        if self.error_kind and self.status != "error":
            raise InputError("only the status `error` has a kind", "error_kind")
        if self.known and (self.report.verdict if self.report else self.status) not in ("failed", "error"):
            raise InputError("only a failure or an error can be known", "known")
        return self

    @model_validator(mode="after")
    def _evidence_fits(self) -> Self:
        reports = {"": self.report, **self.report.parts} if self.report else {}
        for part, evidence in self.evidence.items():
            with within(f"evidence[{printable_key(part)!r}]"):
                if part not in reports or (self.report and self.report.shows and not part):
                    raise InputError("this is not a report or a part with an output of its own")
                evidence.check_shapes(reports[part])
        return self


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_json(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if not isinstance(value, str | int | float | None):
        raise InputError(f"JSON cannot hold {value!r:.60}")
    return jsonable(value) if isinstance(value, float) else value


def storable_text(text: str) -> str:
    """Escapes NUL and lone surrogates, which PostgreSQL and UTF-8 cannot hold."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def parse_posted_case(data: object) -> Case | ReportedCase:
    if isinstance(data, Case | ReportedCase):
        return data
    judged = isinstance(data, Mapping) and ("report" in data or "status" in data)
    if judged:
        return ReportedCase.parse(data)
    # Checked here and not in `Case`, which must also read stored cases that exceed today's limits.
    check_document(data)
    return Case.parse(data)


# Pydantic's own serializer for this union warns about every case, in quadratic time.
PostedCase = Annotated[
    Case | ReportedCase,
    PlainValidator(parse_posted_case, json_schema_input_type=Case | ReportedCase),
    PlainSerializer(lambda case: case, return_type=Any),
]


def check_evidence(cases: Sequence[Case | ReportedCase]) -> None:
    """Validates every packed tensor of a run. It adds up their sizes before it unpacks any."""
    sizes = (
        tensor.type.nbytes for _, evidence in _evidence_in(cases) for tensor in evidence.tensors.values()
    )
    if (total := sum(sizes)) > MAX_UNPACKED_BYTES_PER_RUN:
        raise InputError(
            f"the evidence unpacks to {total:,} bytes; the limit is {MAX_UNPACKED_BYTES_PER_RUN:,}", "cases"
        )
    for field, evidence in _evidence_in(cases):
        with within(field):
            evidence.check_contents()


def _evidence_in(cases: Sequence[Case | ReportedCase]) -> Iterator[tuple[str, Evidence]]:
    for number, case in enumerate(cases):
        for part, evidence in case.evidence.items() if isinstance(case, ReportedCase) else ():
            yield f"cases[{number}].evidence[{printable_key(part)!r}]", evidence
