"""Causes for quantize. Each is a change under which the rejected output would be right."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from ulpwatch.diagnose.causes.packing import axis_names, repackings
from ulpwatch.diagnose.failure import finite_median, random_subset
from ulpwatch.diagnose.op_causes.scales import misplaced, off_by, read_as_plain, swizzled, wrong_scales
from ulpwatch.diagnose.wording import finding, format_number
from ulpwatch.ops.quantisation import Quantisation, Rounding
from ulpwatch.ops.quantize import Recipe
from ulpwatch.report.model import Finding
from ulpwatch.tensors.dtypes import Array, bits_of, dtype_of, is_integer, widen

# A cause, its words, and whether it reproduces the output.
Trial = tuple[str, str, bool]

_ROUNDINGS: dict[str, Rounding] = {
    "truncated toward zero": np.trunc,
    "rounded down": np.floor,
    "rounded up": np.ceil,
    "rounded away from zero": lambda steps: np.copysign(np.ceil(np.abs(steps)), steps),
    "truncated after adding one half": lambda steps: np.trunc(steps + 0.5),
}
_SAMPLE = 2**11
# The odds against a chance match that a cause needs, in bits.
_MIN_EVIDENCE_BITS = 10


def find_quantiser_cause(call: Quantisation, name: str, expected: Array, stored: Array) -> Finding | None:
    """The cause for the output `name`, which the kernel gave as `stored`."""
    actual = call.outputs[name]
    wrong = widen(actual) != expected
    # A value of up to 8 bits often matches by chance.
    bits = {8: 1.5, 16: 5}.get(max(bits_of(dtype_of(actual)), 8), 16 if name != "zero" else 1.5)
    if wrong.sum() * bits < _MIN_EVIDENCE_BITS or not np.isfinite(widen(actual)[wrong]).any():
        return None
    if name == "out":
        trials = _value_trials(call, wrong.ravel())
    elif name == "scale":
        trials = _scale_trials(call, expected.reshape(call.scale.shape), stored)
    else:
        trials = _zero_trials(call, wrong.reshape(call.zero.shape)) if name == "zero" else iter(())
    with np.errstate(all="ignore"):
        return next((finding(cause, words) for cause, words, fits in trials if fits), None)


def _value_trials(call: Quantisation, wrong: Array) -> Iterator[Trial]:
    numbers = np.concatenate([random_subset(np.flatnonzero(x), _SAMPLE) for x in (wrong, ~wrong)])
    index, out = np.unravel_index(numbers, call.x.shape), call.outputs["out"]

    def picked(values: Array) -> Array:
        return widen(values.reshape(call.x.shape)[index])

    actual, axes = picked(out), axis_names(call.x.ndim)

    def fits(
        values: Array = actual,
        scale: Array = call.scale,
        zero: Array = call.zero,
        rounding: Rounding = np.rint,
    ) -> bool:
        return bool(np.all(call.values_at(index, values, scale, zero, rounding) == values))

    for words, values in repackings(out, axis_names(out.ndim)):
        yield "packing", f"the output is right but for {words}", fits(picked(values))
    zero = call.at(call.zero, index)
    for words, rounding in _ROUNDINGS.items():
        clause = f"the values are {words}, not rounded to nearest"
        yield "rounding", clause, fits(rounding=rounding)
        if is_integer(call.element) and np.any(zero):
            # The zero point may be added after the rounding.
            yield "rounding", clause, fits(rounding=lambda steps, way=rounding: way(steps - zero) + zero)  # type: ignore[misc]
    if is_integer(call.element):
        low, high = call.limits
        unclamped = widen(call.x[index]) / (call.at(call.scale, index) * call.tensor_scale) + zero
        wrapped = (np.rint(unclamped) - low) % (high - low + 1) + low
        right = call.values_at(index, actual, call.scale, call.zero, np.rint) == actual
        clause = "values beyond the range wrap around, and do not saturate"
        yield "saturated", clause, bool(np.all(right | (wrapped == actual)))
        for words, other in (("left out", 0 * call.zero), ("subtracted, not added", -call.zero)):
            yield "zero_point", f"the values match a zero point that is {words}", fits(zero=other)
        flipped = (actual - low + (high - low + 1) // 2) % (high - low + 1) + low
        yield "zero_point", "the values have their top bit flipped, as if signed for unsigned", fits(flipped)
        # What the values that were not clamped had added to them.
        used = np.where((low < actual) & (actual < high), actual - unclamped + zero, np.nan)
        offset, constant = (round(finite_median(x)) for x in (used - zero, used))
        clause = "the values match a zero point that is"
        yield "zero_point", f"{clause} {off_by(offset)}", fits(zero=call.zero + offset)
        yield "zero_point", f"{clause} {constant} everywhere", fits(zero=0 * call.zero + constant)
    for words, scale, _ in wrong_scales(call.scale, axes):
        yield "scale", f"the values match the scale {words}", fits(scale=scale)
    for factor in (2, 0.5):
        yield "scale", f"the values match {factor} times the stored scale", fits(scale=factor * call.scale)
    if call.tensor_scale != 1:
        yield "scale", "the values match tensor_scale left out", fits(scale=call.scale / call.tensor_scale)
    clause = f"the values match the scale before it was rounded to {call.scale_dtype.name}"
    yield "scale", clause, fits(scale=call.spans / call.qmax / call.tensor_scale)
    lower = np.abs(actual - zero).max()
    clamped = np.clip(call.values_at(index, actual, call.scale, call.zero, np.rint) - zero, -lower, lower)
    clause = f"the values are clamped at {format_number(lower)}, short of the end of their range"
    yield "saturated", clause, bool(lower and np.all(clamped == actual - zero))


def _scale_trials(call: Quantisation, expected: Array, stored: Array) -> Iterator[Trial]:
    own, wrong, axes = call.scale, call.scale != expected, axis_names(call.x.ndim)

    def fits(other: Quantisation, rounding: Rounding = np.rint) -> bool:
        return bool(np.all((other.scales(rounding) == other.scale) | ~other.judged))

    def with_params(**params: Any) -> bool:
        return fits(replace(call, op=call.op.model_copy(update=params)))

    def with_scale(scale: Array) -> bool:
        return fits(call.with_output("scale", scale))

    if own.size > 1 and not np.ptp(own):
        same = format_number(own.flat[0], 7)
        is_floor = 1.01 * np.max(call.plain_scales, where=call.judged, initial=0) < own.flat[0] < 1
        also = f", as min_scale = {same} gives for these data" if is_floor else ""
        yield "scale", f"every block has the same scale, {same}{also}", True
    recipes = [x for x in get_args(Recipe) if x != "minmax" and with_params(recipe=x)]
    for factor in (2, 0.5, 4, 0.25):
        also = f', as the recipe "{recipes[0]}" gives for these data' if recipes else ""
        yield "scale", f"every scale is {factor} times the right one{also}", with_scale(own / factor)
    for recipe in recipes:
        yield "scale", f'the scales match recipe = "{recipe}", not "{call.recipe}"', True
    yield "scale", "the scales are inverted: each is the factor that x was multiplied by", with_scale(1 / own)
    if call.tensor_scale != 1:
        yield "scale", "the scales match tensor_scale left out", with_scale(own / call.tensor_scale)
    if call.recipe == "absmax":
        qmax = round(2 * finite_median((call.spans / own / call.tensor_scale)[wrong])) / 2
        for near in (x for x in (qmax, round(qmax), qmax - 0.5, qmax + 0.5) if x > 0):
            yield "scale", f"the scales match qmax = {near:g}, not {call.qmax:g}", with_params(qmax=near)
    for words, rounding in _ROUNDINGS.items():
        yield "rounding", f"the scales are {words}, not rounded to nearest", fits(call, rounding)
    excess = finite_median((own - call.plain_scales)[wrong])
    if added := call.added_epsilon([*call.usual_epsilons, *([excess] if excess > 0 else [])]):
        clause = f"every scale has an epsilon added, which min_scale = {format_number(added, 7)} declares"
        yield "scale", clause, with_params(min_scale=added)
    least = float(own[wrong].min())
    if np.any(own > least) or least < 1:
        yield "scale", f"the scales match min_scale = {format_number(least, 7)}", with_params(min_scale=least)
    for words, x in _other_ranges(call):
        yield "scale", f"the scales match {words}", fits(replace(call, inputs={**call.inputs, "x": x}))
    plain = call.plain_scales

    def holds(other: Array) -> bool:
        slack = (
            2.0**-20
            if bits_of(dtype_of(call.inputs["x"])) > 16 or bits_of(call.scale_dtype) == 8
            else 2.0**-6
        )
        return _explains(np.isclose(own, other, slack, 0), wrong, call)

    for words, other in misplaced(plain, axes):
        yield "scale", f"the scales are {words}", holds(other)
    if call.op.scale_layout == "swizzled":
        memory = stored.ravel("K").view(call.scale_dtype)
        for other in read_as_plain(widen(memory), own.shape):
            yield "scale", "the scales are stored plainly, not swizzled", with_scale(other)
    else:
        for other in read_as_plain(swizzled(plain), own.shape):
            yield "scale", "the scales are swizzled, though scale_layout is plain", holds(other)


def _other_ranges(call: Quantisation) -> Iterator[tuple[str, Array]]:
    """Copies of x whose blocks have the range that a faulty search would find."""
    x, (rows, columns), zero = call.x, call.block, np.zeros((), call.x.dtype)
    yield "the largest value, not the largest magnitude", np.where(x > 0, x, zero)
    places = np.arange(x.shape[-1]) % columns
    if columns > 1:
        yield "the range of only the first half of each block", np.where(places < columns // 2, x, zero)
        yield "the range of each block without its last element", np.where(places < columns - 1, x, zero)
    if rows == 1 and x.shape[-1] % columns == 0 and x.shape[-2] % columns == 0:
        yield "blocks that run along the other axis", x.mT.reshape(x.shape)
        across = x.reshape(*x.shape[:-2], -1, columns, x.shape[-1]).mT
        yield "blocks that run along the other axis", across.reshape(x.shape)
    if rows == 1 and x.shape[-1] % (2 * columns) == 0:
        sizes = np.abs(call.x).reshape(*x.shape[:-1], -1, 2 * columns).max(-1).repeat(2 * columns, -1)
        yield f"blocks of {2 * columns:,} elements, not {columns:,}", sizes.astype(x.dtype)


def _zero_trials(call: Quantisation, wrong: Array) -> Iterator[Trial]:
    low, high = call.limits
    half, own = (high - low + 1) // 2, call.zero
    offset = round(finite_median((own - call.plain_zeros)[wrong]))
    mended = {"those of unsigned values": own - half, "those of signed values": own + half}
    for words, zero in (mended | {off_by(offset): own - offset, "negated": -own}).items():
        right = call.with_output("zero", zero).zeros()
        yield "zero_point", f"the zero points are {words}", _explains(right == zero, wrong, call)
    if own.size > 1 and not np.ptp(own):
        yield "zero_point", f"every block has the same zero point, {format_number(own.flat[0])}", True
    for words, other in misplaced(call.plain_zeros, axis_names(call.x.ndim)):
        yield "zero_point", f"the zero points are {words}", _explains(other == own, wrong, call)


def _explains(matches: Array, wrong: Array, call: Quantisation) -> bool:
    """Whether a guess matches nearly all of the wrong blocks, and of the others that have one answer."""
    return bool(min(np.mean(matches[blocks]) for blocks in (wrong, wrong | call.live)) >= 0.98)
