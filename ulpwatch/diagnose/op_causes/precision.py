"""Arithmetic narrower than declared, and the declaration under which the output would pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.declarations import Declaration, declarations, named_in, sensitivity_cost
from ulpwatch.diagnose.failure import finite_median
from ulpwatch.diagnose.hypothesis import NARROW_FORMATS, Hypothesis, description_length, resembles
from ulpwatch.diagnose.op_causes.attention import AttentionFamily
from ulpwatch.diagnose.op_causes.dots import DotFamily
from ulpwatch.diagnose.op_causes.emulations import emulate
from ulpwatch.diagnose.op_causes.families import Family, intermediates_of
from ulpwatch.diagnose.op_causes.intermediates import Intermediate
from ulpwatch.diagnose.op_causes.norms import NormFamily, SoftmaxFamily
from ulpwatch.diagnose.op_causes.plausibility import NARROWED_TO, Plausibility
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.diagnose.wording import finding
from ulpwatch.error_model.hardware import MATRIX_UNITS
from ulpwatch.error_model.precision import Precision, rint_away
from ulpwatch.errors import InputError
from ulpwatch.ops import bind_op
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.convolution import Conv2d
from ulpwatch.reference import OpCall, compute_reference
from ulpwatch.report.model import Finding, Report
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import Rule
from ulpwatch.rules.matrix_unit import MatrixUnitBits
from ulpwatch.scan.judge import judge
from ulpwatch.scan.vacuous_pass import withhold_vacuous_pass
from ulpwatch.tensors.dtypes import DTYPES, Array, is_integer, widen
from ulpwatch.tensors.rounding import round_to, spacing

# A problem within these many values and multiplications is judged again whole.
_WHOLE_VALUES = 2**20
_WHOLE_PRODUCTS = 2**28


@dataclass(frozen=True)
class PrecisionAnalysis:
    """Tests whether a failure comes from narrow arithmetic, on a slice of the op."""

    op_slice: OpSlice
    family: Family | None
    op_call: OpCall

    def confirmed(self, clause: str) -> Finding:
        """The finding for a hypothesis that matched, with the declaration that passes if there is one."""
        emulated = [x for x, hypothesis in self._emulations if hypothesis.clause == clause]
        others = [x for x in self._declarations if "float8" not in x.value]
        tried = [*emulated, *named_in(clause, others), *others]
        for number, declaration in enumerate(tried):
            if declaration not in tried[:number] and (report := self._passing(declaration)):
                return self._finding(declaration, report, f": {clause}")
        return finding("low_precision", clause, self.op_slice.sample_size)

    @cached_property
    def intermediates(self) -> list[Intermediate]:
        return list(intermediates_of(self.op_slice, self.family))

    @cached_property
    def operands(self) -> list[Hypothesis]:
        """Hypotheses in which the inputs, and perhaps the results too, are narrowed."""
        hypotheses = list(_rounded_operands(self.op_slice))
        if (name := self._plausibility.format_of_output) is None:
            return hypotheses
        return hypotheses + [
            x._replace(
                clause=x.clause.replace("inputs", "inputs and results"),
                prediction=widen(round_to(x.prediction, DTYPES[name])),
            )
            for x in hypotheses
            if x.clause.endswith(f"rounded to {name}")
        ]

    @cached_property
    def accumulators(self) -> list[Hypothesis]:
        """The sums repeated in each narrower format, and under the other declarations that change them."""
        emulated = [hypothesis for _, hypothesis in self._emulations]
        if not isinstance(self.family, DotFamily | SoftmaxFamily | NormFamily):
            return emulated
        return emulated + [
            Hypothesis("low_precision", f"the errors follow those of a {name} accumulator", result, 4)
            for name in (NARROW_FORMATS if self.op_slice.elements.dtype == np.float64 else NARROW_FORMATS[:2])
            for result in self.family.accumulated(name)
        ]

    @cached_property
    def _declarations(self) -> list[Declaration]:
        bound_op, op = self.op_call.bound_op, self.op_call.bound_op.op
        multiplies = isinstance(op, Attention) or (
            bool(bound_op.dot_length) and "x" not in self.op_slice.inputs
        )
        sums = isinstance(self.family, DotFamily | AttentionFamily) or multiplies
        # Winograd's algorithm needs windows that overlap.
        has_tiles = (
            isinstance(op, Conv2d) and op.stride == (1, 1) and max(bound_op.types["weight"].shape[1:3]) > 1
        )
        found = declarations(
            bound_op.precision, bound_op.operand_dtypes, self.op_slice.elements.dtype, multiplies, sums
        )
        return [x for x in found if x.kind != "algorithm" or has_tiles]

    @cached_property
    def _emulations(self) -> list[tuple[Declaration, Hypothesis]]:
        """What kernels give that compute as a declaration says."""
        bound_op, found = self.op_call.bound_op, []
        for declaration in self._declarations:
            declared = replace(bound_op, precision=declaration.applied_to(bound_op.precision))
            arithmetic = declared.arithmetic(self.op_slice.elements.dtype)
            for words, result in emulate(declaration, arithmetic, self.op_slice, self.family):
                clause = f"the errors follow those of {words}"
                found.append((declaration, Hypothesis("low_precision", clause, result, 4)))
        return found

    def emulated(self) -> Finding | None:
        """A finding if narrow inputs or a narrow accumulator come near to the output.

        Near is enough, as the kernel may order its sums otherwise, or round more than the inputs.
        """
        elements = self.op_slice.elements
        near = [x for x in self.operands + self.accumulators if resembles(elements, x.prediction)]
        if not near:
            return None
        clause = min(near, key=lambda x: description_length(elements, x)).clause
        return self.confirmed(clause.replace("the output matches", "the errors follow those of"))

    def cut_by_unit(self) -> Finding | None:
        """A finding if what looks like a factor or an offset is what a matrix unit cuts off."""
        for declaration, in_order in self._emulations:
            truncates = declaration.changes_unit or declaration.value == "3xtf32"
            is_like = truncates and self._plausibility.is_cut_off(in_order.prediction)
            if is_like and (report := self._passing(declaration)):
                return self._finding(declaration, report, ": the errors have the sign and size of that")
        return None

    def by_size(self) -> Finding | None:
        """A finding if the errors are everywhere, have a narrower format's size, and pass under it."""
        elements = self.op_slice.elements
        if is_integer(elements.dtype) or not elements.block.finite[elements.wrong].all() or len(elements) < 4:
            return None
        # A correct kernel's noise is everywhere too, so only errors comparable to the rejected ones count.
        share = np.mean(elements.excess > finite_median(elements.excess[elements.wrong]) / 32)
        if share < 0.2 or (
            not self._under_auto and self._passes_with(self.op_call.bound_op.precision, [Auto()])
        ):
            return None
        if self._plausibility.has_trend and (cut := self.cut_by_unit()):
            return cut
        for declaration in self._declarations:
            emulated = [x.prediction for own, x in self._emulations if own == declaration]
            report = self._passing(declaration) if self._plausibility.allows(declaration, emulated) else None
            if report and self._plausibility.is_typical(declaration, report):
                return self._finding(declaration, report, "")
        return None

    def other_bits(self) -> Finding | None:
        """A finding for an output that is accurate enough, and failed only for the bits that it has."""
        checks, precision = self.op_slice.failure.report.checks, self.op_call.bound_op.precision
        if any(check.reason == "promotion" for check in checks):
            return self.confirmed("the output has the very bits of a sum with no promotion to float32")
        if [check.rule for check in checks if not check.passed] != [MatrixUnitBits.name]:
            return None
        changes: list[dict[str, str | int | None]] = [{"hardware": name} for name in MATRIX_UNITS]
        changes += [{"promote_every": span} for span in (None, 32, 64, 128, 256)]
        for change in changes:
            subject = (
                "no promotion to float32" if None in change.values() else f"another {next(iter(change))}"
            )
            declaration = Declaration(f"{subject} is", change)
            declared = declaration.applied_to(precision)
            if declared != precision and self._passes_with(declared, [MatrixUnitBits()], may_be_whole=False):
                return finding("rounding", declaration.clause(), self.op_slice.sample_size)
        if not self._passes_with(precision, [Auto()]):
            return None
        clause = "it passes auto, so it probably adds in another order, or without the matrix unit"
        return finding("rounding", clause)

    @cached_property
    def _plausibility(self) -> Plausibility:
        return Plausibility(self.op_slice, self.family, self.op_call.bound_op)

    def _finding(self, declaration: Declaration, report: Report, reason: str) -> Finding:
        clause = declaration.clause("" if self._under_auto else " auto") + reason
        found = finding("low_precision", clause, None if self._rejudges_whole else self.op_slice.numbers.size)
        cost = sensitivity_cost(self.op_slice.failure.report.sensitivity, report.sensitivity)
        return replace(found, message=f"{found.message} {cost}")

    @cached_property
    def _under_auto(self) -> bool:
        """Whether only auto failed. Other rules do not loosen with the declared precision."""
        return all(check.passed or check.rule == Auto.name for check in self.op_slice.failure.report.checks)

    @cached_property
    def _rejudges_whole(self) -> bool:
        bound_op, inputs, size = self.op_call.bound_op, self.op_call.inputs, self.op_slice.failure.actual.size
        terms = bound_op.dot_length or 1
        if isinstance(bound_op.op, Attention):
            # Each score costs an exponential, as much as some hundreds of products.
            terms = inputs["k"].shape[-2] * 512 // inputs["v"].shape[-1]
        values = 4 * size + sum(x.size for x in inputs.values())
        return values <= _WHOLE_VALUES and size * terms <= _WHOLE_PRODUCTS

    def _passing(self, declaration: Declaration) -> Report | None:
        """The report under this declaration, if it is a pass."""
        rules = self.op_call.rules if self._under_auto else [Auto()]
        return self._passes_with(declaration.applied_to(self.op_call.bound_op.precision), rules)

    def _passes_with(
        self, precision: Precision, rules: Sequence[Rule], may_be_whole: bool = True
    ) -> Report | None:
        op_slice, op_call, whole = self.op_slice, self.op_call, may_be_whole and self._rejudges_whole
        op, inputs = call = op_slice.whole if whole else op_slice.call
        try:
            bound_op = bind_op(op, call.types, precision)
            request = replace(op_call.request, precision=bound_op.precision)
            reference = compute_reference(bound_op, inputs, rules, request)
        except InputError:
            # The op's own parameters rule this declaration out.
            return None
        actual: Array = (
            op_slice.failure.actual if whole else op_slice.raw_actual.reshape(bound_op.output_shape)
        )
        declared = OpCall(bound_op, inputs, rules, request)
        return withhold_vacuous_pass(judge(actual, *reference), reference, declared, None) or None


def _rounded_operands(op_slice: OpSlice) -> Iterator[Hypothesis]:
    ignored = op_slice.op.index_inputs + op_slice.op.side_inputs
    operands = {name: x for name, x in op_slice.wide.items() if name not in ignored}
    for name, form in NARROWED_TO.items():
        steps = {key: spacing(x, form) for key, x in operands.items()}
        inexact = {key: x / steps[key] for key, x in operands.items()}
        inexact = {key: x for key, x in inexact.items() if np.any(np.rint(x) != x)}
        ways = [("rounded", np.rint), ("truncated", np.trunc)] + [("rounded", rint_away)] * (name == "tf32")
        for verb, rounding in ways if inexact else ():
            changed = {key: rounding(x) * steps[key] for key, x in inexact.items()}
            clause = f"the output matches inputs {verb} to {name}"
            yield Hypothesis(
                "low_precision", clause, op_slice.predict(None, **changed), 1 + (name == "float16")
            )
