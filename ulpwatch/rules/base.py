"""The base classes of rules. An instance of a rule holds its parameters, and is called a check.

A check goes through these steps, of which a rule overrides only those it needs:

1. `resolve`, when the dtypes and the op are known.
2. `bind`, when the op's inputs and reference are known. It is skipped if there is no op.
3. `fit`, when the output is known too.
4. `judge` and `summarise`, for each block of the scan.
5. `conclude`, which gives the verdict.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.errors import InputError
from ulpwatch.ops.base import BoundOp
from ulpwatch.report.model import Caveat, Verdict
from ulpwatch.report.stats import Stats
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.compared import ComparedTensors
from ulpwatch.tensors.dtypes import Array, DType, Tensors, dtype_of, format_of, is_complex
from ulpwatch.tensors.rounding import spacing
from ulpwatch.validation import AnyCase, Model

Mode = Annotated[Literal["strict", "compat"], AnyCase]
CompiledForm = tuple[str, *tuple[float, ...]]


@dataclass(frozen=True)
class CheckContext:
    """What is known of an output before any of its values are."""

    dtype: DType
    bound_op: BoundOp | None = None
    has_bound: bool = False
    # The TOSA data set that the inputs were generated from.
    data_set: int | None = None
    # Whether the reference is a function that is traced, which gives `noise` as an op does.
    traced: bool = False


@dataclass(frozen=True)
class EvaluatedOp:
    """An op with its widened inputs and its float64 reference. `dtype` is the output's."""

    bound_op: BoundOp
    inputs: Tensors
    reference: Array
    dtype: DType


class Outcome(NamedTuple):
    """One of a rule's tests. `passed` is None if it does not apply, or if an earlier one failed."""

    test: str
    value: float | None
    limit: float | None
    passed: bool | None


def first_failure(outcomes: Sequence[Outcome]) -> Outcome | None:
    return next((outcome for outcome in outcomes if outcome.passed is False), None)


class ElementTally(NamedTuple):
    """How many elements a rule rejected, and the largest value that it gave any element."""

    failures: int = 0
    worst: float = 0.0

    def merged(self, other: "ElementTally") -> "ElementTally":
        return ElementTally(self.failures + other.failures, max(self.worst, other.worst))


@dataclass(frozen=True)
class Evidence:
    """What the scan gathered for one rule. `summaries` has one entry for each block, in order."""

    stats: Stats
    elements: ElementTally
    summaries: list[Any]
    compared: ComparedTensors
    # The numbers of the elements in the first block that holds this rule's worst value.
    worst_block: range
    # What `conclude` worked out that the rule's later steps need again.
    memo: dict[str, Any] = field(default_factory=dict)


class Rule(Model):
    name: ClassVar[str]
    # Whether the rule wants an op's `working_reference`, where the op has one.
    takes_working_reference: ClassVar[bool] = False
    # Whether the rule needs a `bound` tensor where there is no op to derive one from.
    takes_bound: ClassVar[bool] = False
    # Whether the rule can fail with no element rejected.
    judges_whole: ClassVar[bool] = True
    # Whether to judge against the reference as given. Rounding it to the output's dtype would add to a
    # tolerance that the caller stated.
    _unrounded: bool = PrivateAttr(False)

    def resolve(self, context: CheckContext) -> Self:
        """Fills in what depends on the dtype or the op. Raises InputError if the rule cannot judge this."""
        return self

    def bind(self, evaluated: EvaluatedOp) -> tuple[Self, dict[str, Array]]:
        """Derives what depends on an op's values: the rule's last parameters, and `Block.aux_tensors`.

        Each auxiliary tensor broadcasts to the reference's shape. The checks of a case share one set of
        names.
        """
        return self, {}

    def demanded(self, aux_tensors: Tensors) -> Array | None:
        """The one output that the rule accepts, if that is not the op's reference. A report shows it."""
        return None

    def fit(self, compared: ComparedTensors) -> Self:
        """Derives what depends on the tensors' values."""
        return self.with_unrounded(
            self._unrounded and dtype_of(compared.expected) != dtype_of(compared.actual)
        )

    def with_unrounded(self, wanted: bool) -> Self:
        """A copy of the check that judges against the unrounded reference if `wanted`."""
        rule = self.model_copy()
        rule._unrounded = wanted
        return rule

    def unrounded_if_given(self, tolerance: str, context: CheckContext) -> Self:
        """Judges against the unrounded reference if the caller stated this tolerance, in strict mode.

        With an op the reference is still rounded, since it stands in for ggml's or Tensile's CPU run, which
        has the output's dtype.
        """
        given = tolerance in self.model_fields_set and getattr(self, "mode", None) == "strict"
        return self.with_unrounded(given and context.bound_op is None)

    def as_judged(self, block: Block) -> Block:
        """The block whose `rounded` is the reference that this rule judges by."""
        return block.promoted if self._unrounded else block

    def summarise(self, block: Block) -> Any:
        """Whatever `conclude` needs from this block beyond the statistics. Called from several threads."""
        return None

    @abstractmethod
    def conclude(self, evidence: Evidence) -> Verdict: ...

    def sensitivity(self, evidence: Evidence, verdict: Verdict) -> float | None:
        """The smallest uniform relative error that a test of the whole tensor catches, in closed form.

        It is infinite if none is caught. None asks for a search, which is slower.
        """
        return None if self.judges_whole else math.inf

    def rejects_zeros(self, evidence: Evidence, verdict: Verdict) -> bool | None:
        """Whether an all-zero output surely fails. None asks for a trial on a sample."""
        return None

    def caveats(self, dtype: DType, verdict: Verdict, stats: Stats) -> list[Caveat]:
        return []

    def verdict(
        self,
        reason: str | None,
        value: float | None,
        limit: float | None,
        failures: int | None = None,
        **details: Any,
    ) -> Verdict:
        """This check's verdict, which is a pass if `reason` is None."""
        details |= {"unrounded": True} if self._unrounded else {}
        return Verdict(self.name, reason is None, failures, value, limit, reason, self.model_dump(), details)

    def verdict_of_tests(self, tests: Sequence[Outcome], failures: int, **details: Any) -> Verdict:
        """For a rule of several tests. The figures are those of the first that failed, or else the first."""
        failed = first_failure(tests)
        shown, listed = failed or tests[0], [test._asdict() for test in tests]
        reason = failed.test if failed else None
        return self.verdict(reason, shown.value, shown.limit, failures, tests=listed, **details)

    def require_real(self, context: CheckContext) -> None:
        if is_complex(context.dtype):
            raise InputError(f"{self.name} is not defined for {context.dtype.name}")


class ElementRule(Rule):
    """A rule that accepts or rejects each element on its own.

    A subclass sets `name`, declares its parameters as pydantic fields, and implements `judge` and `limit`.
    """

    judges_whole: ClassVar[bool] = False

    @property
    def limit(self) -> float:
        """The largest acceptable value. It is 1 where values are errors divided by their allowance."""
        return 1

    @abstractmethod
    def judge(self, block: Block) -> tuple[Array, Array]:
        """Two arrays: each element's non-negative value, which may be NaN, and whether it is accepted.

        It is called from several threads, with NumPy's floating-point warnings off.
        """

    def first_rejected(self, sample: Block) -> float | None:
        """The smallest uniform relative error at which `judge` rejects an element of the sample.

        The sample has real floats, with references that are finite and not zero. Return None if there is no
        closed form, and the error is found by a search.
        """
        return None

    def compiled_form(self) -> CompiledForm | None:
        """The name in `scan.compiled.rules.JUDGES` that equals `judge` on real floats, then its arguments."""
        return None

    def conclude(self, evidence: Evidence) -> Verdict:
        failures, worst = evidence.elements
        return self.verdict("element" if failures else None, worst, self.limit, failures)


def smallest_error_beyond(sample: Block, allowance: Array) -> float:
    """`first_rejected` for a rule that accepts the rounded reference and this allowance."""
    size, form = np.abs(sample.wide_expected), format_of(sample.actual.dtype)
    edge = np.maximum(size + allowance, np.abs(sample.wide_rounded))
    step = spacing(edge, form)
    # The output leaves the last accepted value half a step after it.
    leaves = (np.floor(edge / step) * step - size) + step / 2
    return float(np.fmin.reduce(leaves / size, initial=np.inf))
