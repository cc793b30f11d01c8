"""What a rule is. An instance holds the rule's parameters, so it is a check."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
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
    """What a check will be asked to judge, known before any value is."""

    dtype: DType
    bound_op: BoundOp | None = None
    has_bound: bool = False
    # The TOSA data set that the inputs were generated from.
    data_set: int | None = None
    # Whether the case measures the aid `noise` itself, by running its own reference in the working precision.
    calibrated: bool = False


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


class Rule(Model):
    name: ClassVar[str]
    # Whether the rule wants an op's `working_reference`, where the op has one.
    takes_working_reference: ClassVar[bool] = False
    # Whether the rule needs a `bound` tensor where there is no op to derive one from.
    takes_bound: ClassVar[bool] = False
    # Whether the rule can fail with no element rejected.
    judges_whole: ClassVar[bool] = True
    # Rounding the reference to the output's dtype would add to a tolerance that the caller gave.
    _unrounded: bool = PrivateAttr(False)

    def resolve(self, subject: CheckContext) -> Self:
        """Fills in what depends on the dtype or the op, and refuses a subject that the rule cannot judge."""
        return self

    def bind(self, solved: EvaluatedOp) -> tuple[Self, dict[str, Array]]:
        """Given an op, derives what depends on the values: the rule's last parameters, and `Block.aux_tensors`.

        Each aid broadcasts to the reference's shape. The checks of a case share one set of names.
        """
        return self, {}

    def fit(self, compared: ComparedTensors) -> Self:
        """Derives what depends on the tensors' values."""
        return self.unrounded(self._unrounded and dtype_of(compared.expected) != dtype_of(compared.actual))

    def unrounded(self, wanted: bool) -> Self:
        """The same check, against the reference as it was given if `wanted`."""
        rule = self.model_copy()
        rule._unrounded = wanted
        return rule

    def as_given(self, tolerance: str, subject: CheckContext) -> Self:
        """For an upstream rule. Its CPU run has the output's dtype, which an op's reference stands in for."""
        given = tolerance in self.model_fields_set and getattr(self, "mode", None) == "strict"
        return self.unrounded(given and subject.bound_op is None)

    def seen(self, block: Block) -> Block:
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
        """A pass if there is no `reason`."""
        details |= {"unrounded": True} if self._unrounded else {}
        return Verdict(self.name, reason is None, failures, value, limit, reason, self.model_dump(), details)

    def verdict_of(self, tests: Sequence[Outcome], failures: int, **details: Any) -> Verdict:
        """For a rule of several tests. The figures are those of the first that failed, or else the first."""
        failed = first_failure(tests)
        shown, listed = failed or tests[0], [test._asdict() for test in tests]
        reason = failed.test if failed else None
        return self.verdict(reason, shown.value, shown.limit, failures, tests=listed, **details)

    def require_real(self, subject: CheckContext) -> None:
        if is_complex(subject.dtype):
            raise InputError(f"{self.name} is not defined for {subject.dtype.name}")


class ElementRule(Rule):
    """Accepts or rejects each element on its own."""

    judges_whole: ClassVar[bool] = False

    @property
    def limit(self) -> float:
        """The largest acceptable value. It is 1 where values are errors divided by their allowance."""
        return 1

    @abstractmethod
    def judge(self, block: Block) -> tuple[Array, Array]:
        """Each element's non-negative value, and whether it is accepted. The value may be NaN."""

    def first_rejected(self, sample: Block) -> float | None:
        """The smallest uniform relative error at which `judge` rejects one of these, in closed form.

        They are real floats, with references that are finite and not zero. None asks for a search.
        """
        return None

    def compiled_form(self) -> CompiledForm | None:
        """The judge in jit/judges.py that equals `judge` on real floats, and its parameters."""
        return None

    def conclude(self, evidence: Evidence) -> Verdict:
        failures, worst = evidence.elements
        return self.verdict("element" if failures else None, worst, self.limit, failures)


def first_beyond(sample: Block, allowance: Array) -> float:
    """`first_rejected`, for a rule that accepts the rounded reference and errors within this allowance."""
    size, form = np.abs(sample.wide_expected), format_of(sample.actual.dtype)
    edge = np.maximum(size + allowance, np.abs(sample.wide_rounded))
    step = spacing(edge, form)
    # The output leaves the last accepted value half a step after it.
    leaves = (np.floor(edge / step) * step - size) + step / 2
    return float(np.fmin.reduce(leaves / size, initial=np.inf))
