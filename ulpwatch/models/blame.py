"""Decides which module a failure belongs to. A tensor may be wrong in one module because of another."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ulpwatch.diagnose.causes.buffers import prepend_findings
from ulpwatch.diagnose.wording import counted
from ulpwatch.models.calls import Call, Slot
from ulpwatch.models.masked_rows import MaskedRows
from ulpwatch.models.modules import map_leaves
from ulpwatch.models.replay import Replay
from ulpwatch.models.verdicts import Judge, Verdict, Verdicts, compared, failed, relative_error, unchecked
from ulpwatch.models.weights import Weight
from ulpwatch.report.model import Finding
from ulpwatch.tensors.convert import as_array
from ulpwatch.tracing.steps import UnmodelledError

# Each diagnosis takes seconds, and a fault that every layer shares needs only one.
MOST_DIAGNOSED = 3


def blame_weights(root: Call, verdicts: Verdicts, weights: list[Weight]) -> None:
    """A weight that differs fails the modules that it spoils, or else the one that holds it."""
    for weight in (x for x in weights if x.differs):
        users = [x for x in verdicts.values() if weight in x.weights]
        blamed = [x for x in users if x.report.failed]
        # A buffer may be computed in another way, and another class may hold a weight transposed.
        if (
            not blamed
            and weight.is_parameter
            and not (users and weight.has_other_class and _is_unlike(weight))
        ):
            blamed = [_holder(root, verdicts, weight)]
        for verdict in blamed:
            verdicts[verdict.call] = _with_weight(verdict, weight)


def _prefix(call: Call) -> str:
    return f"{call.module_name}." if call.module_name else ""


def _is_unlike(weight: Weight) -> bool:
    """Whether it holds the same values in other places, or else hardly any that are the same."""
    port, own = (as_array(x).astype(np.float64) for x in (weight.port, weight.tensor))
    is_far = np.abs(port - own) > np.abs(own) / 16
    return bool(is_far.mean() > 0.9 or np.array_equal(np.sort(port, None), np.sort(own, None)))


def blame_ties(root: Call, verdicts: Verdicts, weights: list[Weight]) -> None:
    """Weights that the reference ties must be tied in the port, or each gets only a part of its gradient."""
    first: dict[int, Weight] = {}
    for weight in (x for x in weights if x.is_parameter and x.port is not None and x.port.requires_grad):
        other = first.setdefault(id(weight.own), weight)
        if other.port is not weight.port and not (verdict := _holder(root, verdicts, weight)).report.failed:
            message = f"The reference ties {weight.name} to {other.name}. The port has two parameters."
            verdicts[verdict.call] = failed(verdict, Finding("weights", message))


def blame_state(root: Call, verdicts: Verdicts, weights: list[Weight], changed: set[str]) -> None:
    """A buffer that only the port changes will spoil its next call."""
    updated = {name for call in root.finished() for name in call.buffers}
    for weight in (x for x in weights if x.name in changed - updated and x.port is not None):
        if not (verdict := _holder(root, verdicts, weight)).report.failed:
            message = f"It changes {weight.name}, which the reference does not."
            verdicts[verdict.call] = failed(verdict, Finding("input_modified", message))


def _holder(root: Call, verdicts: Verdicts, weight: Weight) -> Verdict:
    holders = [x for x in root.finished() if x in verdicts and weight.name.startswith(_prefix(x))]
    return verdicts[max(holders, key=lambda call: len(call.module_name))]


def _with_weight(verdict: Verdict, weight: Weight) -> Verdict:
    if _has_cause(verdict, "weights"):
        more = Finding("weights", f"{weight.name} differs too.")
        return replace(verdict, report=replace(verdict.report, findings=[*verdict.report.findings, more]))
    actual, expected = as_array(weight.port), as_array(weight.tensor)
    checked = compared(actual, expected)
    count = f"{checked.report.checks[0].failures:,} of {counted(actual.size, 'element')}"
    finding = Finding("weights", f"The weights differ from the reference's: {weight.name}, in {count}.")
    return replace(
        verdict,
        tensor=weight.name,
        report=prepend_findings(checked.report, [finding]),
        own_error=relative_error(actual, expected),
        actual=lambda: actual,
        checked=checked,
    )


def _has_cause(verdict: Verdict, cause: str) -> bool:
    return any(x.cause == cause for x in verdict.report.findings)


def blame_arguments(verdicts: Verdicts, judge: Judge) -> None:
    """A module that is right for the flags and masks that it got passes. The one that chose them fails."""
    for call in [x for x in verdicts if x.parent]:
        failure, differences = verdicts[call], _differences(call)
        if not (failure.report.failed and differences) or _has_cause(failure, "arguments"):
            continue
        # The reference's code need not accept the port's arguments.
        with suppress(Exception):
            verdicts[call] = (
                again if (again := judge.forward(call, overrides=differences)).report else failure
            )
        if verdicts[call] is failure:
            continue
        chooser = next(
            x
            for x in call.ancestors()
            if x in verdicts and not (x.parent and differences.keys() & _differences(x))
        )
        passed = ", ".join(f"{name} = {_shown(x)}" for name, x in differences.items())
        wanted = ", ".join(_shown(call.scalars.get(name, ...)) for name in differences)
        finding = Finding(
            "arguments", f"It calls {call.name} with {passed}, where the reference passes {wanted}."
        )
        if not verdicts[chooser].report.failed:
            diagnosed = (
                failure if _diagnoses(verdicts) >= MOST_DIAGNOSED else judge.forward(call, diagnoses=True)
            )
            verdicts[chooser] = _moved(diagnosed, chooser, [finding])


def excuse_masked_rows(verdicts: Verdicts, judge: Judge) -> list[str]:
    """Judges a failure again with the other usual results for wholly masked rows. Returns where one fits."""
    for call in [x for x in verdicts if verdicts[x].failing]:
        best = None
        for rows in (MaskedRows("zero"), MaskedRows("equal")):
            call.masked_rows = rows
            with suppress(UnmodelledError, RuntimeError):
                Replay(call, judge.weights, judge.opened).probe()
            if not (rows.share and verdicts[call].failing):
                break
            # A module that is also wrong keeps the better fit, so that its cause can be found.
            again = judge.forward(call)
            if again.report or (again.failing and _misfit(again) < _misfit(verdicts[call]) / 2):
                verdicts[call], best = again, rows
        call.masked_rows = best
    return [x.name for x in verdicts if x.masked_rows]


def _misfit(verdict: Verdict) -> float:
    return sum(verdict.failing.values())


def blame_overwrites(verdicts: Verdicts, judge: Judge) -> None:
    """A module that overwrites an argument fails, if that is all that is wrong in its parent."""
    for parent in [x for x in verdicts if verdicts[x].report.failed]:
        for call in (x for x in parent.children if x in verdicts and not verdicts[x].report.failed):
            left = call.port.after if call.port else {}
            overwritten = {
                path: replace(slot, port=left[slot.port_path], source=None)
                for path, slot in call.inputs.items()
                if slot.port
                and path not in call.changes
                and left.get(slot.port_path, slot.port) is not slot.port
            }
            if not overwritten:
                continue
            before, call.after = call.after, map_leaves(call.after, overwritten.get, Slot)
            again, call.after = judge.forward(parent), before
            if again.report:
                message = f"It overwrites its input {', '.join(overwritten)}, which {parent.name} uses again."
                verdicts[call] = _moved(verdicts[parent], call, [Finding("input_modified", message)])
                verdicts[parent] = again
                break


def _differences(call: Call) -> dict[str, Any]:
    """The port's arguments that are another number or flag than the reference's, or None on one side only."""
    port, differences = call.port, dict[str, Any]()
    for name, value in port.scalars.items() if port else ():
        # If neither side passes it, another default is the module's own fault.
        is_passed = name in call.arguments or name in (port.names if port else ())
        if is_passed and (call.scalars.get(name, value) != value or (value is None and name in call.inputs)):
            differences[name] = value
    for name, stored in port.arguments.items() if port else ():
        if call.scalars.get(name, ...) is None:
            differences[name] = Slot(call, stored.shape, stored.tensor().dtype, stored, name)
    return differences


def _shown(argument: object) -> str:
    return "a tensor" if argument is ... or isinstance(argument, Slot) else f"{argument!r:.60}"


def _diagnoses(verdicts: Verdicts) -> int:
    return sum(x.checked is not None for x in verdicts.values())


def _moved(verdict: Verdict, call: Call, findings: list[Finding]) -> Verdict:
    tensor = verdict.tensor if " of " in verdict.tensor else f"{verdict.tensor} of {verdict.call.name}"
    return replace(
        verdict, call=call, tensor=tensor, report=prepend_findings(verdict.report, findings), culprit=""
    )


def diagnose(root: Call, verdicts: Verdicts, judge: Judge) -> None:
    """Finds the first failures' causes. One may lie in code that computed an input that is not known."""
    calls = {x.name: x for x in root.finished()}
    blamed: list[Call] = []
    budget = MOST_DIAGNOSED
    for call in calls.values():
        verdict = verdicts.get(call)
        if not (verdict and verdict.report.failed) or call in blamed:
            continue
        if source := next((x for x in blamed if x.name in verdict.scopes), None):
            verdicts[call] = _inherited(verdict, source)
            continue
        if budget and not verdict.report.findings:
            verdict = judge.forward(call, diagnoses=True)
        budget = max(budget - 1, 0)
        own = list(call.finished())
        culprit = calls.get(verdict.culprit) or next(_failing_sources(verdict, verdicts, calls), call)
        if culprit in own:
            verdicts[call] = _located(verdict, culprit)
        else:
            verdicts[call], verdicts[culprit] = _inherited(verdict, culprit), _moved(verdict, culprit, [])
            blamed.append(culprit)


def _failing_sources(verdict: Verdict, verdicts: Verdicts, calls: Mapping[str, Call]) -> Iterator[Call]:
    """The calls that computed its input, and fail too or give other shapes. One fault explains both."""
    for call in (x for name, x in calls.items() if name in verdict.scopes and x.port):
        if any(not x.port and call.port and x.port_path in call.port.outputs for x in call.outputs.values()):
            yield call
    for call in verdict.call.ancestors():
        if call.name in verdict.scopes and call in verdicts and verdicts[call].report.failed:
            yield call


def _inherited(verdict: Verdict, source: Call) -> Verdict:
    reason = f"Its input comes from {source.name}, which is wrong, and the port did not show that input."
    return unchecked(verdict.call, verdict.tensor, verdict.actual, reason)


def _located(verdict: Verdict, culprit: Call) -> Verdict:
    """Says where else the fault may lie, or in which child that the port did not show."""
    call, report = verdict.call, verdict.report
    if culprit is not call:
        first, *others = report.findings
        report = replace(
            report, findings=[replace(first, message=f"{first.message[:-1]}, in {culprit.name}."), *others]
        )
    elif call.parent and call.port and not (verdict.culprit or call.port.names or call.port.arguments):
        message = (
            f"The port did not show its input, so the fault may also lie in the code of {call.parent.name} "
            f"that computes it. A dump named {call.name}.input would tell."
        )
        report = report.with_warning("input_unknown", message)
    return replace(verdict, report=report)
