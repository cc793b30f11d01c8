"""The steps into which a traced function is broken, and the run that evaluates them exactly."""

import linecache
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from ulpwatch.tensors.arrays import is_array
from ulpwatch.tensors.dtypes import FORMATS, Array, DType, is_integer, part_dtype

FLOAT64 = np.dtype(np.float64)
_LIBRARIES = ("ulpwatch", "numpy", "torch", "contextlib", "functools")
_LONGEST_QUOTE = 100
# A traced function may set this, for the `scope` of its steps' sites.
SCOPE = ContextVar("scope", default="")


class Kind(Enum):
    """What a step does, as far as its rounding error is concerned."""

    # Copies or selects values.
    MOVE = auto()
    CAST = auto()
    # add, sub, mul or div.
    ARITHMETIC = auto()
    # Any other element-wise function.
    FUNCTION = auto()
    # A sum or a mean over some axes.
    SUM = auto()
    MATMUL = auto()
    # Any other sum of terms or of products, such as a convolution.
    LINEAR = auto()
    # A sum whose partial sums are outputs too.
    SCAN = auto()
    # Additions into chosen elements, which GPUs make atomically.
    SCATTER = auto()
    # Jumps where an operand crosses some value: a comparison, or floor.
    THRESHOLD = auto()
    # Bends there: maximum, or clamp.
    KINK = auto()
    # Finds positions by comparing an operand's elements with each other: argmax, or sort.
    ORDER = auto()
    # Anything else. It is assumed to be backward stable.
    OPAQUE = auto()


class UnmodelledError(Exception):
    """The function does something for which there is no reference or no tolerance."""


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        code = code if len(code) <= _LONGEST_QUOTE else f"{code[:_LONGEST_QUOTE]}..."
        return f"line {self.number} of {Path(self.file).name}" + (f", `{code}`" if code else "")


class Site(NamedTuple):
    """Where a step comes from. It is the same in every run, and in every pass of a loop."""

    line: Line | None
    # The columns of the expression in that line.
    columns: tuple[int | None, ...]
    # The name of the autograd node, if the step is part of that line's gradient.
    gradient: str
    # Counts the steps into which the expression is broken.
    ordinal: int
    # The module's call that it belongs to, in a model. Layers share their lines.
    scope: str = ""


# A site, and how often the run has passed it before.
Visit = tuple[Site, int]


class SumOrigin(NamedTuple):
    """What a noisy run remembers of a value that is a sum's result, times weights. The arrays are flat."""

    # The sum's standard deviation. None once it has been multiplied by a tensor.
    deviation: Array | None
    # The operands, if the sum was a matrix product.
    factors: tuple[Array, Array] | None
    weights: Array | float = 1.0


@dataclass
class Value:
    """An operand or a result. `data` is float64, complex128 or integer, or a Python number for a constant."""

    data: Any
    # The real dtype that the function's author would have here. None for constants and integers.
    nominal: DType | None = None
    # Whether it holds nothing but input values, moved or converted.
    raw: bool = False
    from_sum: SumOrigin | None = None
    # A narrower dtype that it was widened from, and since only moved or, if that is float8, scaled.
    widened_from: DType | None = None
    # In a noisy run, the terms in each element of a product that has since only been scaled or shifted.
    terms: int = 0
    # Whether it is an input of which a kernel may have had more digits, or another rounding.
    inexact: bool = False
    # Whether the function may have changed this input. Only PyTorch can tell that it did not.
    is_written: bool = True

    @property
    def held_in(self) -> DType | None:
        """The dtype in which a kernel would give it to a matrix unit."""
        return self.nominal if self.widened_from is None else self.widened_from

    @property
    def is_constant(self) -> bool:
        return not is_array(self.data)

    @property
    def is_float(self) -> bool:
        """Whether it is a tensor of real or complex floats."""
        return not self.is_constant and not is_integer(self.data.dtype)

    @classmethod
    def of_input(cls, tensor: Array, inexact: bool = False) -> "Value":
        """A float64 copy of a tensor that comes from outside the function."""
        if is_integer(tensor.dtype):
            return cls(tensor.copy("K"), raw=True)
        with np.errstate(invalid="ignore"):
            wide = tensor.astype(np.complex128 if tensor.dtype.kind == "c" else FLOAT64)
        return cls(wide, part_dtype(tensor.dtype.newbyteorder("=")), raw=True, inexact=inexact)


class CpuRounding(NamedTuple):
    """Rounding that PyTorch's CPU kernel adds to a step. A kernel on another device is not allowed it."""

    dtype: DType
    # How many parts of a sum are added up in that dtype. With 1, only the result is rounded.
    parts: float


@dataclass
class Step:
    name: str
    kind: Kind
    operands: list[Value]
    # Takes the operands' data, or changed copies of it.
    compute: Callable[[Sequence[Any]], list[Array]]
    # The real dtype of its floating-point results.
    nominal: DType
    # The axes of a SUM, or the one along which an ORDER ranks.
    axes: tuple[int, ...] = ()
    # The terms in each result of an average, which its value on ones does not show.
    terms: int = 0
    on_cpu: CpuRounding | None = None
    # What the author wrote, if this is only one step of it, as in "layer_norm".
    part_of: str = ""
    site: Site = field(default=Site(None, (), "", 0))

    @property
    def arguments(self) -> list[Any]:
        return [operand.data for operand in self.operands]


class Run:
    """One evaluation of a function. This one is exact, and subclasses change the results of its steps."""

    def __init__(self) -> None:
        # For a step that autograd runs: the node's name, and the number of the step that it differentiates.
        self.gradient_of: Callable[[], tuple[str, int] | None] = lambda: None
        # Whether the function got a NumPy view of a PyTorch tensor, through which it may write unseen.
        self.has_lent_memory = False
        self._places: dict[int, tuple[Line | None, tuple[int | None, ...]]] = {}
        self._last: object = None
        self._ordinal = 0

    def enter(self, value: Value) -> Value:
        """Called with each input. It may give the value other data, but must not change the array."""
        return value

    def results(self, step: Step) -> list[Array]:
        return step.compute(step.arguments)

    def note_untraced(self, tensor: Array | None) -> None:
        """Called with a float tensor whose history is unknown, or with None where values leave the trace."""

    def note_outside(self, tensor: object) -> None:
        """Called with each PyTorch tensor that is no input, such as a weight, before its first use."""

    def note_random(self, name: str, state: bytes) -> None:
        """Called with the state of the generator, before a random op."""

    def gelu_form(self, form: str) -> str:
        """Called with the `approximate` of each GELU. Its two forms differ in more than one step."""
        return form

    def evaluate(self, step: Step) -> list[Value]:
        step.site = self._next_site()
        with np.errstate(all="ignore"):
            results = self.results(step)
        floats = [operand for operand in step.operands if operand.is_float]
        raw = step.kind in (Kind.MOVE, Kind.CAST) and bool(floats) and all(x.raw for x in floats)
        source = _widened_from(step, floats)
        return [
            Value(x, None, raw) if is_integer(x.dtype) else Value(x, step.nominal, raw, None, source)
            for x in results
        ]

    def remember_place(self, number: int) -> None:
        """Notes the current line as that of autograd's node `number`."""
        if number not in self._places and (frame := _user_frame()):
            self._places[number] = _place(frame)

    def _next_site(self) -> Site:
        frame, node = _user_frame(), self.gradient_of()
        line, columns = _place(frame) if frame else self._places.get(node[1] if node else -1, (None, ()))
        here = line, columns, node, SCOPE.get()
        self._ordinal, self._last = self._ordinal + 1 if here == self._last else 0, here
        return Site(line, columns, node[0] if node and not frame else "", self._ordinal, here[-1])


def widest(dtypes: Iterable[DType]) -> DType | None:
    """The float dtype to which these promote, or None if there are none."""
    distinct = sorted(set(dtypes), key=lambda dtype: -FORMATS[dtype].bits)
    if len(distinct) > 1 and distinct[0].itemsize == distinct[1].itemsize:
        return np.dtype(np.float32)
    return distinct[0] if distinct else None


def _widened_from(step: Step, floats: list[Value]) -> DType | None:
    # A scale in e8m0 is no operand.
    sources = [x for value in floats if (x := value.held_in) is not None and FORMATS[x].fraction_bits]
    if step.name in ("mul", "div"):
        sources = [x for x in sources if x.itemsize == 1]
    elif step.kind not in (Kind.MOVE, Kind.CAST):
        return None
    source = max(sources, key=lambda x: x.itemsize, default=None)
    return source if source is not None and source.itemsize < step.nominal.itemsize else None


def _user_frame() -> FrameType | None:
    """The innermost frame of the traced function's own code. None inside autograd's engine."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name not in ("_engine_run_backward", "call_traced"):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return frame
        frame = frame.f_back
    return None


def call_traced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function. The search for a step's line of source stops at this frame."""
    return function(*arguments)


def _place(frame: FrameType) -> tuple[Line, tuple[int | None, ...]]:
    # Not f_lasti itself, which moves as the interpreter specialises a call.
    return Line(frame.f_code.co_filename, frame.f_lineno), _positions(frame.f_code)[frame.f_lasti // 2]


@lru_cache(maxsize=256)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())
