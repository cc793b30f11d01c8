"""Judges modules together where the port shares out their work in another way than the reference.

The tensors between such modules differ, and the differences cancel. A group's tolerance is looser, so only a
gross difference leads here.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby

from ulpwatch.models.calls import Call, Slot
from ulpwatch.models.verdicts import Judge, Verdict, Verdicts
from ulpwatch.tensors.dtypes import DType

# An error of this share of a tensor comes from another function, and is no near miss.
_GROSS, _GROSS_IN_FLOAT32 = 0.1, 1e-4


def merge_fused(root: Call, verdicts: Verdicts, judge: Judge) -> list[str]:
    """Returns words for each group."""
    groups = []
    for parent in root.finished():
        for candidates in _neighbours(parent.children, verdicts):
            merged = next((x for x in candidates if _merge_siblings(x, verdicts, judge)), None)
            groups += [" + ".join(x.name for x in merged)] if merged else []
        if parent in verdicts and (moved := _merge_into_parent(parent, verdicts, judge)):
            groups.append(" + ".join(x.name for x in (parent, *moved)))
    return groups


def _neighbours(calls: list[Call], verdicts: Verdicts) -> Iterator[list[list[Call]]]:
    """Each run of idle modules with the one before it, or the one after it, if that may do their work."""
    runs = [(is_idle, list(run)) for is_idle, run in groupby(calls, _is_idle)]
    for number, (is_idle, idle) in enumerate(runs):
        before = [x for _, run in runs[:number][-1:] for x in run[-1:] if _may_absorb(verdicts.get(x), idle)]
        after = [
            x for _, run in runs[number + 1 :][:1] for x in run[:1] if _may_absorb(verdicts.get(x), idle)
        ]
        if is_idle:
            yield [[x, *idle] for x in before] + [[*idle, x] for x in after]


def _is_idle(call: Call) -> bool:
    """Whether the port lacks the module, or has one that returns its input where the reference's does not."""
    inputs, output = call.inputs.values(), call.main_output
    if not call.changes and all(set(inputs) & set(x.lineage()) for x in call.outputs.values()):
        return False
    if output is None:
        return not any(x.main_output for x in call.finished())
    return any(y.port is output.port for x in inputs for y in x.lineage())


def _may_absorb(verdict: Verdict | None, idle: list[Call]) -> bool:
    if verdict and any(x.differs for x in verdict.weights) and any(x.module.state_dict() for x in idle):
        return True
    return _is_gross(verdict)


def _is_gross(verdict: Verdict | None) -> bool:
    return bool(verdict and _gross_slots(verdict))


def _gross_slots(verdict: Verdict) -> set[Slot]:
    return {x for x, error in verdict.failing.items() if x.port and is_gross_error(error, x.port.dtype)}


def is_gross_error(error: float, dtype: DType) -> bool:
    return error > (_GROSS_IN_FLOAT32 if dtype.itemsize > 2 else _GROSS)


def _merge_siblings(group: list[Call], verdicts: Verdicts, judge: Judge) -> bool:
    """As for a convolution with a folded batch norm."""
    inner = [x for call in group[:-1] for x in call.outputs.values()]
    inner += [x for call in group[1:] for x in (*call.inputs.values(), *call.changes.values())]
    modules = {x.module_name for call in group for x in call.finished()}
    folded = [x for x in judge.weights if x.module_name in modules and x.differs]
    parent = next(x for x in group[0].ancestors() if x in verdicts or not x.parent)
    if not _forget(inner, [*group, parent], verdicts, judge, may_all_pass=bool(folded)):
        return False
    for weight in folded:
        weight.port, weight.differs = None, False
    return True


def _merge_into_parent(parent: Call, verdicts: Verdicts, judge: Judge) -> list[Call]:
    """As for a norm that also adds the residual, or an expert that gets its tokens in another order."""
    gross = _gross_slots(verdicts[parent])
    children = [x for x in parent.children if x in verdicts]
    wrong = [x for x in children if _is_gross(verdicts[x])]
    suspects = [x for x in children if x in wrong or gross & set(x.inputs.values())]
    # The fewest first, since the others keep their own, tighter checks.
    choices = [
        wrong,
        suspects,
        [y for x in suspects for y in x.finished()],
        [y for x in children for y in x.finished()],
    ]
    for calls in dict.fromkeys(tuple(x) for x in choices if x and suspects and gross):
        slots = [
            slot for x in calls for slot in (*x.inputs.values(), *x.outputs.values(), *x.changes.values())
        ]
        # A wrong argument alone is a fault. It takes another signature, or a second one that undoes it.
        undone = gross - set(slots)
        may_cancel = undone or all(map(_has_other_signature, calls))
        if may_cancel and _forget(slots, [*calls, parent], verdicts, judge, must_pass=undone):
            return [x for x in calls if x in children]
    return []


def _has_other_signature(call: Call) -> bool:
    paired = {x.port_path for x in call.inputs.values() if x.port}
    return bool(
        call.port and any(x.is_float and path not in paired for path, x in call.port.arguments.items())
    )


def _forget(
    slots: Iterable[Slot],
    calls: list[Call],
    verdicts: Verdicts,
    judge: Judge,
    may_all_pass: bool = False,
    must_pass: Iterable[Slot] = (),
) -> bool:
    """Forgets the port's tensors in these slots, if fewer of these calls' tensors then fail, and no other."""
    ports = {slot: slot.port for slot in slots}
    calls = [x for x in calls if x in verdicts]
    before = {slot for call in calls for slot in verdicts[call].failing}
    for slot in ports:
        slot.port = None
    again = {call: judge.forward(call) for call in calls if call.is_judged}
    after = {slot for verdict in again.values() for slot in verdict.failing}
    has_verdicts = all(x.report.status != "unchecked" for x in again.values())
    if has_verdicts and (after < before or (may_all_pass and not after)) and after.isdisjoint(must_pass):
        for call in calls:
            del verdicts[call]
        verdicts |= again
        return True
    for slot, port in ports.items():
        slot.port = port
    return False
