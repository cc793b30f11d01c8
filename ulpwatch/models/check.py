"""Checks a whole model, and builds its report: one part for each call of a module."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Module

from ulpwatch.diagnose.causes.buffers import prepend_findings
from ulpwatch.error_model.precision import Precision
from ulpwatch.errors import InputError, MismatchError, unknown
from ulpwatch.execution.check import CheckedOutput, CheckedOutputs, without_diagnosis
from ulpwatch.limits import MAX_NAME_LENGTH
from ulpwatch.models import blame
from ulpwatch.models.accumulated import FreeRun
from ulpwatch.models.calls import Call, pair_calls
from ulpwatch.models.dumps import read_dumps
from ulpwatch.models.live import Inputs, record
from ulpwatch.models.modules import ROOT, copied, leaves, map_leaves, named_modules, plain_name, uncompiled
from ulpwatch.models.recording import Recording, TensorStore
from ulpwatch.models.verdicts import Judge, Verdict, compared, has_own_gradients, unchecked
from ulpwatch.models.weights import installed, pair_weights
from ulpwatch.report.model import Finding, Layer, Report, join_names
from ulpwatch.tensors.convert import as_torch
from ulpwatch.tensors.dtypes import Tensors, format_of


class CheckedModel(NamedTuple):
    report: Report
    outputs: CheckedOutputs
    inputs: Tensors
    precision: Precision


def check_model(
    model: Any, inputs: object, reference: object, names: object, backward: bool, precision: Precision
) -> CheckedModel:
    is_dumped = isinstance(model, Mapping | str | os.PathLike)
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
            _require_same_output(root, recording)
        precision = precision.on(recording.hardware)
        outputs = _checked_parts(root, arguments, recording, precision, backward)
    report = replace(Report.gathered({name: x.report for name, x in outputs.items()}), layer=None)
    for code, message in recording.warnings.items():
        report = report.with_warning(code, message)
    return CheckedModel(report, outputs, given, precision)


def _checked_parts(
    root: Call, inputs: Inputs, recording: Recording, precision: Precision, backward: bool
) -> CheckedOutputs:
    weights = pair_weights(root.module, recording)
    judge = Judge(weights, precision, recording.is_inexact)
    free_run = FreeRun(root, recording.unobserved)
    try:
        free_run.run(inputs, weights)
    except (RuntimeError, TypeError) as error:
        recording.warnings["accumulated"] = (
            f"The built-up errors are missing: in float64, the reference raises {error!r:.200}."
        )
    with installed({x: x.tensor for x in weights}):
        verdicts = {call: judge.forward(call) for call in root.finished() if call.main_output}
        if fused := blame.merge_fused(root, verdicts, judge):
            recording.warnings["fused"] = (
                f"These modules are fused in the port, and judged together: {join_names(fused)}."
            )
        blame.blame_arguments(verdicts, judge)
        blame.blame_overwrites(verdicts, judge)
        blame.blame_weights(root, verdicts, weights)
        blame.diagnose(root, verdicts, judge)
        if not any(x.report.failed for x in verdicts.values()):
            _check_results(root, verdicts, free_run, judge)
        ordered = [verdicts[call] for call in root.finished() if call in verdicts]
        ordered += _backward_verdicts(root, judge) if backward else ()
    recording.warnings |= _gaps(root, recording)
    return {
        f"{x.call.name}.grad" if x.backward else x.call.name: _part(x, verdicts, free_run) for x in ordered
    }


def _check_results(root: Call, verdicts: blame.Verdicts, free_run: FreeRun, judge: Judge) -> None:
    """Finds what can be wrong with the model's output though each module is right."""
    spoiled = {call: x.overflowed for call, x in free_run.errors.items() if x.overflowed is not None}
    last = [call for call in root.finished() if call in verdicts][-1]
    if spoiled and last in spoiled:
        call, expected = next(iter(spoiled.items()))
        call = call if call in verdicts else next(x for x in call.ancestors() if x in verdicts)
        actual = free_run.errors[next(iter(spoiled))].port.array()
        with without_diagnosis():
            largest = format_of(actual.dtype).largest
            checked = compared(
                actual, np.where(np.isfinite(actual), actual, expected.real.clip(-largest, largest))
            )
        message = (
            "It is the first to give NaN or infinity where the float64 reference is finite, and that reaches "
            "the model's output. Its code is right for its inputs, but they or its results leave the range "
            f"of {actual.dtype.name}."
        )
        report = prepend_findings(checked.report, [Finding("nonfinite", message)])
        verdicts[call] = Verdict(call, "the output", report, None, lambda: actual, checked)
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


def _backward_verdicts(root: Call, judge: Judge) -> Iterator[Verdict]:
    boundaries = {call for call in root.finished() if has_own_gradients(call)}
    if root not in boundaries:
        reason = "The port differentiates an input or an output that the reference does not have."
        yield replace(unchecked(root, "the gradients", root.main_port.array, reason), backward=True)
        return
    budget = blame.MOST_DIAGNOSED
    for call in _backwards(root):
        verdict = judge.backward(call, boundaries) if call in boundaries else None
        if verdict and verdict.report.failed and budget:
            verdict, budget = judge.backward(call, boundaries, diagnoses=True), budget - 1
        yield from [verdict] if verdict else ()


def _backwards(call: Call) -> Iterator[Call]:
    """In the order in which their backward passes finish."""
    for child in reversed(call.children):
        yield from _backwards(child)
    yield call


def _part(verdict: Verdict, verdicts: blame.Verdicts, free_run: FreeRun) -> CheckedOutput:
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


def _gaps(root: Call, recording: Recording) -> dict[str, str]:
    """Warnings about what was judged only loosely, or not at all."""
    warnings = {}
    if not root.main_output:
        warnings["incomplete"] = (
            f"The code after the last dump is not checked. Dump the model's output as {ROOT!r} too."
        )
    if any(
        x.module.training and "dropout" in type(x.module).__name__.lower() and getattr(x.module, "p", 0)
        for x in root.finished()
    ):
        warnings["training"] = (
            "The reference is in training mode, so its dropout is random. Call eval() on both models."
        )
    lacking = [x.name for x in root.finished() if x.parent and x.parent.main_output and not x.main_output]
    if lacking and recording.modules and "fused" not in recording.warnings:
        warnings["missing"] = (
            f"The port has no call like these, so each is judged with its parent: {join_names(lacking)}. "
            "If they have other names there, pass `names`."
        )
    return warnings


def _require_same_output(root: Call, recording: Recording) -> None:
    assert root.port
    ports = root.port.outputs
    for path, slot in root.outputs.items():
        port = ports.get(slot.port_path)
        if not slot.port and (port or slot is next(iter(root.outputs.values()))):
            given = f"{port.dtype.name} {list(port.shape)}" if port else "no such tensor"
            wanted = f"{str(slot.dtype).removeprefix('torch.')} {list(slot.shape)}"
            raise MismatchError(
                f"the model gives {given}, but the reference gives {wanted}", f"output {path}".strip()
            )
    if not root.outputs:
        raise InputError("it returns no tensor, so there is nothing to check", "reference")


def _parse_inputs(inputs: object) -> Inputs:
    """A single tensor is the only argument, and NumPy's arrays become PyTorch's."""
    if isinstance(inputs, Tensor | np.ndarray):
        inputs = (inputs,)
    if not isinstance(inputs, Mapping | tuple | list):
        raise InputError(f"expected a tuple or a dict of forward's arguments, got {inputs!r:.60}", "inputs")
    arguments = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    converted: Inputs = map_leaves(arguments, lambda _, x: as_torch(x), np.ndarray, objects=False)
    return converted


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
