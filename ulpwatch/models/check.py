"""Checks a whole model, and builds its report: one part for each call of a module."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Module

from ulpwatch.diagnose.causes.buffers import prepend_findings
from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError, unknown
from ulpwatch.execution.check import CheckedOutput, CheckedOutputs, without_diagnosis
from ulpwatch.execution.placement import ReferenceDevice, device_for
from ulpwatch.limits import MAX_NAME_LENGTH
from ulpwatch.models import blame
from ulpwatch.models.accumulated import FreeRun, spread_of_masked_rows
from ulpwatch.models.backward import backward_verdicts
from ulpwatch.models.calls import Call, pair_calls
from ulpwatch.models.dumps import read_dumps
from ulpwatch.models.fusion import is_gross_error, merge_fused
from ulpwatch.models.gaps import blame_lost_results, gap_warnings, require_same_output, withhold_misnamed
from ulpwatch.models.live import Inputs, record
from ulpwatch.models.modules import ROOT, copied, leaves, map_leaves, named_modules, plain_name, uncompiled
from ulpwatch.models.narrow_buffers import blame_narrow_buffers
from ulpwatch.models.recording import Recording, TensorStore
from ulpwatch.models.verdicts import (
    Judge,
    Verdict,
    Verdicts,
    compared,
    describe,
    failed,
    unchecked,
    why_unmodelled,
)
from ulpwatch.models.weights import Weight, installed, names_by_weights, pair_weights
from ulpwatch.report.model import Finding, Layer, Report, join_names
from ulpwatch.tensors.convert import as_torch
from ulpwatch.tensors.dtypes import Tensors, format_of

_LARGE_ERROR = 0.1
_DUMPS = (Mapping, str, os.PathLike)


class CheckedModel(NamedTuple):
    report: Report
    outputs: CheckedOutputs
    inputs: Tensors
    precision: Precision


def check_model(
    model: Any,
    inputs: object,
    reference: object,
    names: object,
    backward: bool,
    precision: Precision,
    reference_device: ReferenceDevice,
) -> CheckedModel:
    is_dumped = isinstance(model, _DUMPS)
    if not (is_dumped or callable(model)):
        raise InputError(f"expected a module, or its dumps by name or by path, got {model!r:.60}", "model")
    if is_dumped and backward:
        raise InputError("dumps hold no gradients, so this needs a live model", "backward")
    trusted = uncompiled(model if reference is None else reference)
    if not isinstance(trusted, Module):
        got = "none was given" if reference is None else f"got {reference!r:.60}"
        raise InputError(
            f"expected a torch.nn.Module that computes the right outputs, but {got}", "reference"
        )
    arguments, renames = _parse_inputs(inputs), _parse_names(names, model, trusted)
    weights = list(model.parameters()) if isinstance(model, Module) else []
    device = device_for(reference_device, (arguments, weights))
    check = partial(_checked, model, arguments, trusted, backward, precision, device)
    renames = renames or _unwrapped(model, trusted)
    guesses = names_by_weights(model, trusted, renames)
    checked = check(renames | guesses)
    failures = {name: x for name, x in checked.outputs.items() if x.report.failed}
    if not guesses or checked.report or (failures and all(map(_is_near_miss, failures.values()))):
        return checked
    # A guessed module was judged on its own input, so its failure stands.
    if any(x.report.layer and x.report.layer.module in guesses.values() for x in failures.values()):
        return checked
    # Nobody promised that these modules get the reference's tensors. The port may reorder its rows, say.
    unguessed = check(renames)
    if checked.report.status == unguessed.report.status:
        return checked
    message = (
        "Modules with other names hold the same parameters but get other tensors, so they are judged with "
        "their parents, more loosely. If they should get the same tensors, these parts are wrong: "
        f"{join_names([*failures])}."
    )
    report = unguessed.report.with_warning("regrouped", message) if failures else unguessed.report
    return unguessed._replace(report=report)


def _is_near_miss(part: CheckedOutput) -> bool:
    error = part.report.layer.own_error if part.report.layer else None
    return error is not None and not is_gross_error(error, part.actual.dtype)


def _checked(
    model: Any,
    arguments: Inputs,
    trusted: Module,
    backward: bool,
    precision: Precision,
    device: Any,
    renames: Mapping[str, str],
) -> CheckedModel:
    is_dumped = isinstance(model, _DUMPS)
    with closing(TensorStore()) as store:
        given = {name: x.array() for name, x in store.keep_all(leaves(arguments)).items()}
        if is_dumped:
            recording = read_dumps(model, arguments, trusted, renames, store)
        else:
            recording = record(model, arguments, renames, backward, store)
        # Dumps do not show the port's inputs, but it had them in its own dtype.
        root = pair_calls(
            trusted, copied(arguments, None, recording.dtype if is_dumped else None), recording, store
        )
        if not is_dumped:
            require_same_output(root)
        precision = precision.on(recording.hardware)
        outputs = _checked_parts(root, arguments, recording, precision, backward, store, device)
    report = replace(Report.gathered({name: x.report for name, x in outputs.items()}), layer=None)
    for code, message in recording.warnings.items():
        report = report.with_warning(code, message)
    return CheckedModel(report, outputs, given, precision)


def _checked_parts(
    root: Call,
    inputs: Inputs,
    recording: Recording,
    precision: Precision,
    backward: bool,
    store: TensorStore,
    device: Any,
) -> CheckedOutputs:
    weights = pair_weights(root.module, recording)
    judge = Judge(weights, precision, recording.is_inexact, device)
    free_run = FreeRun(root, recording.unobserved)
    try:
        free_run.run(inputs, weights)
    except (RuntimeError, TypeError) as error:
        recording.warnings["accumulated"] = (
            f"The built-up errors are missing: in float64, the reference raises {error!r:.200}."
        )
    with installed({x: x.tensor for x in weights}):
        verdicts = {call: judge.forward(call) for call in root.finished() if call.is_judged}
        if masked := blame.excuse_masked_rows(verdicts, judge):
            recording.warnings["masked_rows"] = (
                "For padding whose row of attention is wholly masked, one side gives zeros and the other the "
                "mean of the values. That is allowed, but outputs and built-up errors differ there: "
                f"{join_names(masked)}."
            )
        if fused := merge_fused(root, verdicts, judge):
            recording.warnings["fused"] = (
                f"These modules are fused in the port, and judged together: {join_names(fused)}."
            )
        blame.blame_overwrites(verdicts, judge)
        blame.blame_arguments(verdicts, judge)
        blame.blame_weights(root, verdicts, weights)
        blame.diagnose(root, verdicts, judge)
        blame_narrow_buffers(verdicts, judge, recording)
        blame_lost_results(root, verdicts, recording)
        blame.blame_state(root, verdicts, weights, recording.state)
        if backward:
            blame.blame_ties(root, verdicts, weights)
        if masked and not any(x.report.failed for x in verdicts.values()):
            _check_padding(root, verdicts, inputs, weights)
        if not any(x.report.failed for x in verdicts.values()):
            _check_results(root, verdicts, free_run, judge)
        withhold_misnamed(root, verdicts, recording)
        ordered = [verdicts[call] for call in root.finished() if call in verdicts]
        ordered += backward_verdicts(root, judge, recording) if backward else ()
    store.seal()
    recording.warnings |= gap_warnings(root, recording) | _growth_warning(verdicts, free_run)
    return {
        f"{x.call.name}.grad" if x.backward else x.call.name: _part(x, verdicts, free_run) for x in ordered
    }


def _check_padding(root: Call, verdicts: Verdicts, inputs: Inputs, weights: list[Weight]) -> None:
    """Wholly masked rows are free only while the model keeps them apart from the other positions."""
    first = next((x for call, x in verdicts.items() if call.masked_rows), None) or [*verdicts.values()][-1]
    try:
        slot = spread_of_masked_rows(root, inputs, weights)
    except (RuntimeError, TypeError) as error:
        verdicts[first.call] = unchecked(first.call, first.tensor, first.actual, why_unmodelled(error))
        return
    if slot:
        message = (
            "For wholly masked rows of attention, one side gives zeros and the other the mean of the values. "
            f"Later code reads that padding, so {describe(slot)} differs in other positions too."
        )
        verdicts[first.call] = failed(first, Finding("formula", message))


def _check_results(root: Call, verdicts: Verdicts, free_run: FreeRun, judge: Judge) -> None:
    """Finds what can be wrong with the model's output though each module is right."""
    last = [call for call in root.finished() if call.main_output][-1]
    if free_run.first_overflow and last in free_run.overflowed:
        slot, actual, expected = free_run.first_overflow
        call = next(x for x in (slot.call, *slot.call.ancestors()) if x in verdicts)
        with without_diagnosis():
            largest = format_of(actual.dtype).largest
            checked = compared(
                actual, np.where(np.isfinite(actual), actual, expected.real.clip(-largest, largest))
            )
        message = (
            "It is the first to give NaN or infinity where the float64 reference is finite, and that reaches "
            "the model's output. Its code is right for its inputs, but they or its results leave the range "
            f"of {actual.dtype.name}, or a mask of minus infinity hides a whole row."
        )
        report = prepend_findings(checked.report, [Finding("nonfinite", message)])
        verdicts[call] = Verdict(call, describe(slot, call), report, None, lambda: actual, checked)
    elif (
        last.main_port.is_float
        and np.isnan(last.main_port.array()).all()
        and verdicts[last].report.stats.count
    ):
        reason = "Its output is all NaN, and so is the reference's. Any code would pass."
        verdicts[last] = unchecked(last, "the output", last.main_port.array, reason)
    elif free_run.worse and not (whole := judge.whole(root, free_run.worse)).report:
        message = (
            "Each module is right while it is watched, but the model gives another output when it is not. "
            "Watching changes what the compiler fuses, and which tensors share memory."
        )
        findings = [Finding("unobserved", message)] if whole.report.failed else []
        verdicts[root] = replace(whole, report=prepend_findings(whole.report, findings))


def _growth_warning(verdicts: Verdicts, free_run: FreeRun) -> dict[str, str]:
    error = next((x.error for x in reversed(free_run.errors.values())), None)
    if any(x.masked_rows for x in verdicts):
        return {}
    if not error or error < _LARGE_ERROR or not all(x.report for x in verdicts.values()):
        return {}
    message = (
        f"Each module is right, but the output is off by {error:.0%}. The model magnifies rounding, or a "
        "weight is held in too narrow a dtype."
    )
    return {"built_up": message}


def _part(verdict: Verdict, verdicts: Verdicts, free_run: FreeRun) -> CheckedOutput:
    call = verdict.call
    built_up = None if verdict.backward else free_run.errors.get(call)
    layer = Layer(
        call.module_name or ROOT,
        type(call.module).__name__,
        sum(x in verdicts for x in call.ancestors()),
        verdict.tensor[:MAX_NAME_LENGTH],
        verdict.backward,
        verdict.own_error,
        built_up and built_up.error,
    )
    report = replace(verdict.report, layer=layer, accumulated=built_up and built_up.stats)
    if verdict.checked and report.failed:
        return verdict.checked._replace(report=report)
    return CheckedOutput(report, verdict.actual(), None)


def _parse_inputs(inputs: object) -> Inputs:
    """A single tensor is the only argument, and NumPy's arrays become PyTorch's."""
    if isinstance(inputs, Tensor | np.ndarray):
        inputs = (inputs,)
    if not isinstance(inputs, Mapping | tuple | list):
        raise InputError(f"expected a tuple or a dict of forward's arguments, got {inputs!r:.60}", "inputs")
    arguments = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    converted: Inputs = map_leaves(arguments, lambda _, x: as_torch(x), np.ndarray, objects=False)
    return converted


def _unwrapped(model: Any, reference: Module) -> dict[str, str]:
    """`names` for a port that is only wrapped, as DistributedDataParallel wraps one."""
    own, wanted = set(named_modules(model).values()), set(named_modules(reference).values()) - {""}
    if wanted & own:
        return {}
    wrapped = [name for name in own if wanted and {f"{name}.{x}" for x in wanted} <= own]
    return {wrapped[0]: ""} if len(wrapped) == 1 else {}


def _parse_names(names: object, model: Any, reference: Module) -> dict[str, str]:
    names = {} if names is None else names
    if not isinstance(names, Mapping) or not all(isinstance(x, str) for pair in names.items() for x in pair):
        raise InputError(
            'expected the reference\'s name for each of the model\'s, as in {"layers": "h"}', "names"
        )
    parsed = {
        plain_name(own).removeprefix(ROOT): plain_name(other).removeprefix(ROOT)
        for own, other in names.items()
    }
    for side, role, given in ((model, "model", parsed.keys()), (reference, "reference", parsed.values())):
        known = list(named_modules(side).values())
        for name in (x for x in given if known and x not in known):
            raise InputError(
                f"the {role} has an {unknown('module', name, list(filter(None, known))):.400}", "names"
            )
    return parsed
