"""What the port lacks, or did not show. No tensor may go unchecked in silence."""

import math
from collections.abc import Iterable

from ulpwatch.errors import InputError, MismatchError
from ulpwatch.models.calls import Call, Slot
from ulpwatch.models.modules import ROOT
from ulpwatch.models.recording import Recording, Stored
from ulpwatch.models.verdicts import Verdicts, describe, failed, unchecked
from ulpwatch.report.model import Finding, join_names


def require_same_output(root: Call) -> None:
    """The first output of a live port must be the reference's."""
    assert root.port
    if not root.outputs:
        raise InputError("it returns no tensor, so there is nothing to check", "reference")
    path, slot = next(iter(root.outputs.items()))
    if not slot.port:
        port = root.port.outputs.get(slot.port_path)
        given = f"{port.dtype.name} {list(port.shape)}" if port else "no such tensor"
        wanted = f"{str(slot.dtype).removeprefix('torch.')} {list(slot.shape)}"
        raise MismatchError(
            f"the model gives {given}, but the reference gives {wanted}", f"output {path}".strip()
        )


def blame_lost_results(root: Call, verdicts: Verdicts, recording: Recording) -> None:
    """Fails the first module that leaves less in a cache than the reference, or a root that returns less.

    A port may also update a cache elsewhere, so the loss must still show after the last such call.
    """
    # Dumps and compiled hooks do not show what a call leaves behind.
    live = [
        x
        for x in root.finished()
        if x in verdicts and x.port and x.port.names and (x is root or not recording.is_inexact)
    ]
    losses = [(x, _lost_update(x)) for x in live if x.counters or _updates(x)]
    lost_output = _lost_output(root) if root in live else ""
    found = [x for x in losses if x[1]] if lost_output or (losses and losses[-1][1]) else []
    found += [(x, words) for x in live if (words := _lost_buffer(x))]
    found += [(root, lost_output)] if lost_output else []
    for call, words in sorted(found, key=lambda pair: live.index(pair[0]))[:1]:
        if not verdicts[call].report.failed:
            verdicts[call] = failed(verdicts[call], Finding("missing_result", words))


def _lost_update(call: Call) -> str:
    port = call.port
    assert port
    for path, count in call.counters.items():
        if port.counters.get(path, count) != count:
            return f"It leaves {path} at {port.counters[path]}, where the reference leaves it at {count}."
    written = {path: x for path, x in port.after.items() if x is not port.arguments.get(path)}
    return _shortfall(_updates(call), written, port.after)


def _updates(call: Call) -> list[Slot]:
    """What it writes into the arguments that the port is given too, apart from a result in place."""
    names = call.port.names if call.port else []
    return [
        x for x in call.changes.values() if x.port_path.partition(".")[0] in names and not _is_returned(x)
    ]


def _is_returned(slot: Slot) -> bool:
    is_input = any(x.port_path == slot.port_path for x in slot.call.inputs.values())
    return is_input and not slot.port and slot.source in slot.call.outputs.values()


def _lost_output(root: Call) -> str:
    assert root.port
    # A wrapper may return only the main result.
    outputs = root.port.outputs
    return "" if "" in outputs else _shortfall(root.outputs.values(), outputs, outputs)


def _lost_buffer(call: Call) -> str:
    assert call.port
    held = call.port.buffers
    slots = [x for x in call.buffers.values() if x.port_path in held]
    return _shortfall(slots, {x.port_path: held[x.port_path] for x in slots}, held)


def _shortfall(slots: Iterable[Slot], given: dict[str, Stored], held: dict[str, Stored]) -> str:
    """Words for a lost tensor, unless the port's others hold as many values, as another layout would."""
    slots = list(slots)
    lost, paired = [x for x in slots if not x.port], {x.port_path for x in slots if x.port}
    others = sum(math.prod(x.shape) for path, x in given.items() if path not in paired)
    if others >= sum(math.prod(x.shape) for x in lost):
        return ""
    port = held.get(lost[0].port_path)
    found = f"it is {list(port.shape)}" if port else "there is none"
    return (
        f"In the reference, {describe(lost[0], lost[0].call)} is {list(lost[0].shape)}. In the port {found}."
    )


def _is_output_shown(root: Call) -> bool:
    return any(x.port for output in list(root.outputs.values())[:1] for x in output.lineage())


def withhold_misnamed(root: Call, verdicts: Verdicts, recording: Recording) -> None:
    """No pass, if a dump that fits nothing may be the model's output, which is missing."""
    shapes = [x.shape for x in list(root.outputs.values())[:1]]
    names = [name for name, shape in recording.strays.items() if shape in shapes]
    if names and not _is_output_shown(root) and all(x.report for x in verdicts.values()):
        reason = (
            f"The model's output was not dumped, and the dump {names[0]!r} has its shape but fits no module. "
            f"If that is the output, pass names={{{names[0]!r}: {ROOT!r}}}. Otherwise leave it out."
        )
        verdicts[root] = unchecked(root, "the output", list(verdicts.values())[-1].actual, reason)


def gap_warnings(root: Call, recording: Recording) -> dict[str, str]:
    """Warnings about what was judged only loosely, or not at all."""
    warnings, calls = {}, list(root.finished())
    results = [*root.outputs.values(), *root.changes.values()] if recording.modules else []
    if not _is_output_shown(root):
        warnings["incomplete"] = (
            f"The code after the last dump is not checked. Dump the model's output as {ROOT!r} too."
        )
    elif unpaired := [describe(x, root) for x in results if not (x.port or _is_returned(x))]:
        warnings["incomplete"] = (
            f"The port has no tensor like these, so they are not checked: {join_names(unpaired)}."
        )
    if any(
        x.module.training and "Dropout" in type(x.module).__name__ and getattr(x.module, "p", 0)
        for x in calls
    ):
        warnings["training"] = (
            "The reference is in training mode, so its dropout is random. Call eval() on both models."
        )
    lacking = [x.name for x in calls if x.parent and x.parent.main_output and not x.main_output]
    if lacking and recording.modules and "fused" not in recording.warnings:
        warnings["missing"] = (
            f"The port has no call like these, so each is judged with its parent: {join_names(lacking)}. "
            "If they have other names there, pass `names`."
        )
    return warnings
