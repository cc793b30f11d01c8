"""Decides which module a failure belongs to. A tensor may be wrong in one module because of another."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from ulpwatch.diagnose.causes.buffers import prepend_findings
from ulpwatch.diagnose.wording import counted
from ulpwatch.models.calls import Call, Slot
from ulpwatch.models.modules import map_leaves
from ulpwatch.models.verdicts import Judge, Verdict, compared, relative_error, unchecked
from ulpwatch.models.weights import Weight
from ulpwatch.report.model import Finding
from ulpwatch.tensors.convert import as_array

Verdicts = dict[Call, Verdict]
# Each diagnosis takes seconds, and a fault that every layer shares needs only one.
MOST_DIAGNOSED = 3
# An error of this share of the output is another function, and no near miss.
_GROSS = 0.1


def merge_fused(root: Call, verdicts: Verdicts, judge: Judge) -> list[str]:
    """Judges modules together where one does another's work, as a convolution with a folded batch norm does.

    Returns words for each such group.
    """
    groups = []
    for parent in root.finished():
        calls = parent.children
        for is_idle, run in groupby(range(len(calls)), lambda number: _is_idle(calls[number])):  # noqa: B023
            first, *others = run
            last = max([first, *others])
            idle, before, after = (
                calls[first : last + 1],
                calls[max(first - 1, 0) : first],
                calls[last + 1 : last + 2],
            )
            before, after = (
                [x for x in side if is_idle and _may_absorb(verdicts.get(x), idle)]
                for side in (before, after)
            )
            for group in filter(None, (before and before + idle, after and idle + after)):
                if _merged(group, verdicts, judge):
                    groups.append(" + ".join(x.name for x in group))
                    break
    return groups


def _is_idle(call: Call) -> bool:
    """Whether the port lacks the module, or has one that returns its input where the reference's does not."""
    output = call.main_output
    if output is None:
        return not any(x.main_output for x in call.finished()) and not _returns_input(call)
    return any(x.port is output.port for x in call.inputs.values()) and not _returns_input(call)


def _returns_input(call: Call) -> bool:
    inputs = set(call.inputs.values())
    is_in_place = bool(call.changes)
    return not is_in_place and all(inputs & set(x.lineage()) for x in call.outputs.values())


def _may_absorb(verdict: Verdict | None, idle: list[Call]) -> bool:
    """A small error is no sign of fusion. The looser tolerance of a group must not hide it."""
    if verdict is None:
        return False
    if any(x.differs for x in verdict.weights) and any(call.module.state_dict() for call in idle):
        return True
    return verdict.report.failed and (verdict.own_error or 0) > _GROSS


def _merged(group: list[Call], verdicts: Verdicts, judge: Judge) -> bool:
    """Forgets the port's tensors inside the group, if fewer tensors then fail and no other one does."""
    inner = [x for call in group[:-1] for x in call.outputs.values()]
    inner += [x for call in group[1:] for x in (*call.inputs.values(), *call.changes.values())]
    ports = {slot: slot.port for slot in inner}
    affected = [*(x for x in group if x in verdicts), next(x for x in group[0].ancestors() if x in verdicts)]
    modules = {x.module_name for call in group for x in call.finished()}
    weights = [x for x in judge.weights if x.module_name in modules and x.differs]
    failed = {slot for call in affected for slot in verdicts[call].failing}
    for slot in ports:
        slot.port = None
    again = {call: judge.forward(call) for call in affected if call.main_output}
    failing = {slot for verdict in again.values() for slot in verdict.failing}
    if failing < failed or (weights and not failing):
        for call in affected:
            del verdicts[call]
        verdicts |= again
        for weight in weights:
            weight.port, weight.differs = None, False
        return True
    for slot, port in ports.items():
        slot.port = port
    return False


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
            holders = [
                x for x in root.finished() if x in verdicts and f"{weight.name}".startswith(_prefix(x))
            ]
            blamed = [verdicts[max(holders, key=lambda call: len(call.module_name))]]
        for verdict in blamed:
            verdicts[verdict.call] = _with_weight(verdict, weight)


def _prefix(call: Call) -> str:
    return f"{call.module_name}." if call.module_name else ""


def _is_unlike(weight: Weight) -> bool:
    return (relative_error(as_array(weight.port), as_array(weight.tensor)) or 1) > _GROSS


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
        if call.scalars.get(name, value) != value or (value is None and name in call.inputs):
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
        culprit = calls.get(verdict.culprit) or next(_failing_sources(verdict, verdicts), call)
        if culprit in own:
            verdicts[call] = _located(verdict, culprit)
        else:
            verdicts[call], verdicts[culprit] = _inherited(verdict, culprit), _moved(verdict, culprit, [])
            blamed.append(culprit)


def _failing_sources(verdict: Verdict, verdicts: Verdicts) -> Iterator[Call]:
    """The ancestors whose code computed its input, and who fail too. One fault there explains both."""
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
    elif call.parent and not verdict.culprit and not any(x.port for x in call.inputs.values()):
        message = (
            f"The port did not show its input, so the fault may also lie in the code of {call.parent.name} "
            f"that computes it. A dump named {call.name}.input would tell."
        )
        report = report.with_warning("input_unknown", message)
    return replace(verdict, report=report)
