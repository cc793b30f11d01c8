"""Judges a result's kept tensors under another rule. Nothing is stored, and no submitted code runs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from fastapi import HTTPException
from sqlalchemy.orm import Session

from ulpwatch.api import compare
from ulpwatch.backends import BACKENDS
from ulpwatch.cases.plan import CasePlan
from ulpwatch.errors import InputError
from ulpwatch.execution.case_process import CaseKilledError
from ulpwatch.execution.check import CheckedOutput, check_output, without_diagnosis
from ulpwatch.execution.launch import on_hardware
from ulpwatch.jsonable import Json
from ulpwatch.ops.base import BoundOp
from ulpwatch.ops.quantize import Quantize
from ulpwatch.plan import OutputPlan
from ulpwatch.report.model import Report
from ulpwatch.report.summary import has_stray_write, main_output
from ulpwatch.rules import resolve_checks
from ulpwatch.rules.base import CheckContext, Rule
from ulpwatch.tensors.dtypes import Array
from ulpwatch_server.db.lookups import NotFoundError
from ulpwatch_server.results.check_form import format_for_suite, read_check, rule_choices, single_check_errors
from ulpwatch_server.results.evidence import DROPPED, OutputView, get_tensor, run_limited
from ulpwatch_server.results.recording import plan_result
from ulpwatch_server.storage.store import TensorStore

# Anyone who can read a page can ask, and each answer holds whole tensors in memory.
_SLOTS = threading.BoundedSemaphore(2)
_TIME_LIMIT_S = 60
_BUSY = "The server is busy with other what-ifs. Try again in a moment."
# Causes that the guards prove, whatever the values are.
_PROVED = {
    "unwritten": "An element that the kernel never wrote",
    "reads_output": "Reading the output before writing it",
    "stray_read": "A read outside the inputs",
}


@dataclass(frozen=True)
class Trial:
    """A verdict, or else the `refusal` that says why there is none."""

    refusal: str | None = None
    status: str | None = None
    report: Json | None = None
    in_a_suite: str | None = None
    # Why the status is not that of the kept values.
    obstacles: list[str] = field(default_factory=list)
    # The other parts that did not pass, with their statuses. They keep the case from passing.
    others: dict[str, str] = field(default_factory=dict)


class _NoOpError(Exception):
    """Says why the op's reference cannot be computed here."""


def rules_to_try(session: Session, view: OutputView) -> dict[str, type[Rule]]:
    if not _can_try(view):
        return {}
    try:
        _op_of(session, view)
    except (_NoOpError, InputError):
        return rule_choices(has_op=False, has_bound="bound" in view.tensor_names)
    return rule_choices(has_op=True, has_bound=True)


def _can_try(view: OutputView) -> bool:
    """A window is not enough: a pass there would say nothing of the rest."""
    return view.report is not None and "actual" in view.stored_ids


def try_rule(session: Session, store: TensorStore, view: OutputView, rule: str, settings: str) -> Trial:
    if view.report is None or not _can_try(view):
        return Trial(view.why_not_kept)
    if not _SLOTS.acquire(blocking=False):
        return Trial(_BUSY)
    try:
        with single_check_errors():
            check = read_check(rule, settings)
            report = _judge(session, store, view, check)
    except InputError as error:
        return Trial(str(error))
    except CaseKilledError as killed:
        return Trial(f"This is too much work for a what-if: {killed}.")
    except HTTPException as refusal:
        return Trial(refusal.detail)
    except (MemoryError, OSError) as error:
        return Trial(f"The tensors could not be read: {type(error).__name__}.")
    finally:
        _SLOTS.release()
    faults, unjudged = _faults(view.report), _unjudged_launches(view, view.report)
    status = "failed" if faults or report.failed else "unchecked" if unjudged else report.status
    in_a_suite = format_for_suite(check, report.checks[0].params)
    obstacles = faults or ([] if report.failed else unjudged)
    return Trial(None, status, report.to_dict(), in_a_suite, obstacles, _other_parts(view))


def _faults(report: Json) -> list[str]:
    """Describes the faults that fail under any rule."""
    found = ["A stray write"] if has_stray_write(report) else []
    found += [_PROVED[finding["cause"]] for finding in report["findings"] if finding["cause"] in _PROVED]
    return [f"{fault} fails under any rule." for fault in found]


def _unjudged_launches(view: OutputView, report: Json) -> list[str]:
    """Describes the launches that were not kept. A case stops at its first failure; another rule may not."""
    spec, repeats, whole = view.result.case.spec, report["repeats"], view.result.report or report
    outputs = [report, whole, *whole["parts"].values()]
    if varied := [x["repeats"] for x in outputs if x["repeats"] and x["repeats"]["differing"]]:
        share = f"{varied[0]['differing']:,} of {varied[0]['launches']:,} launches"
        return [f"{share} differ from the first, and only one launch was kept."]
    launches = spec.get("repeat", 1) * (2 if spec.get("bounds_check") == "guard_page_all" else 1)
    if launches > (repeats["launches"] if repeats else 1) and view.result.status == "failed":
        return [f"The case has {launches:,} launches, and those after the failure were not judged."]
    return []


def _other_parts(view: OutputView) -> dict[str, str]:
    whole = view.result.report
    if not (whole and whole["parts"]):
        return {}
    parts = whole["parts"] if whole["shows"] else {"": main_output(whole), **whole["parts"]}
    others = {name: part["status"] for name, part in parts.items() if not part["passed"]}
    nodes = (node["name"] for node in view.result.case.spec.get("nodes") or [])
    others |= {name: "not run" for name in nodes if name not in parts}
    return {name: status for name, status in others.items() if name != view.part}


def _judge(session: Session, store: TensorStore, view: OutputView, check: Json) -> Report:
    """Judges against the op if possible, as a suite would: some rules round its reference their own way."""
    try:
        return _against_op(session, store, view, check)
    except _NoOpError as reason:
        if "expected" not in view.stored_ids:
            raise InputError(f"No reference was kept, and none can be computed: {reason}.") from None
        if check["rule"] == "auto":
            raise InputError(f"auto derives its tolerance from an op and its inputs, but {reason}.") from None
        try:
            return _against_kept(session, store, view, check)
        except InputError as error:
            if check["rule"].startswith("tosa"):
                error.message += f". Nothing can be derived from an op, as {reason}."
            raise


def _against_kept(session: Session, store: TensorStore, view: OutputView, check: Json) -> Report:
    has_bound = "bound" in view.tensor_names
    bound = _tensor(session, store, view, "bound", InputError) if has_bound else None
    actual, expected = (store.get(view.stored_ids[role]) for role in ("actual", "expected"))
    return compare(actual, expected, [check], bound)


def _op_of(session: Session, view: OutputView) -> tuple[CasePlan, OutputPlan, BoundOp]:
    if view.result.judged_by == "client":
        raise _NoOpError("this result has its output and a reference, but no inputs")
    plan, target = _output_of(plan_result(session, view.result), view.part)
    if target.bound_op is None:
        own_code = "this case's reference is submitted code, which only a worker runs"
        raise _NoOpError(own_code if plan.case.reference else "this case is two tensors, with no op")
    if isinstance(target.bound_op.op, Quantize):
        raise _NoOpError("the outputs of quantize are judged together, which only a worker does")
    case = plan.case
    if case.kernel and BACKENDS[case.kernel.backend].operands:
        raise _NoOpError(f"only a worker knows how {case.kernel.backend} rounds its operands")
    sources = _sources(view, plan).values() if view.result.case.spec.get("nodes") else ()
    if earlier := [name for name in sources if name not in (view.result.input_ids or {})]:
        raise _NoOpError(f"this node reads the output of {earlier[0]}, which only a worker can make")
    return plan, target, target.bound_op


def _against_op(session: Session, store: TensorStore, view: OutputView, check: Json) -> Report:
    plan, target, bound_op = _op_of(session, view)
    case, sources = plan.case, _sources(view, plan)
    inputs = {role: _tensor(session, store, view, name, _NoOpError) for role, name in sources.items()}
    subject = CheckContext(target.operand.type.dtype, bound_op, "bound" in plan.given)
    if any(given.init == "tosa" for given in case.inputs.values()):
        subject = replace(subject, data_set=plan.point.dims["data_set"])
    output = on_hardware(
        replace(target, rules=resolve_checks([check], subject)), view.result.environment or {}
    )
    actual = store.get(view.stored_ids["actual"])
    work = partial(_report_of, partial(check_output, plan, output, actual, inputs))
    elements = sum(tensor.size for tensor in (actual, *inputs.values()))
    return run_limited(work, elements, min(case.judging_time_s, _TIME_LIMIT_S))


def _report_of(assess: Callable[[], CheckedOutput]) -> Report:
    """Only the verdict is shown, so no time goes to a diagnosis."""
    with without_diagnosis():
        return assess().report


def _output_of(plan: CasePlan, part: str | None) -> tuple[CasePlan, OutputPlan]:
    """A part is a member, a further output, or `member.output`."""
    output = part
    if plan.members and part:
        member, _, output = part.partition(".")
        plan = plan.members[member]
    return plan, plan.outputs[output] if output else plan.main


def _sources(view: OutputView, plan: CasePlan) -> dict[str, str]:
    """Returns the name under which the result has each input."""
    if view.result.case.spec.get("nodes"):
        return {role: given.tensor or "" for role, given in plan.case.inputs.items()}
    return {role: role + plan.point.scope for role in plan.inputs}


def _tensor(
    session: Session, store: TensorStore, view: OutputView, name: str, error: type[Exception]
) -> Array:
    try:
        return get_tensor(session, store, view, name)
    except NotFoundError as refusal:
        if refusal.detail == DROPPED:
            raise error(f"the tensor {name} was dropped") from None
        raise error(f"this host cannot make the very tensor {name} that the worker had") from None
