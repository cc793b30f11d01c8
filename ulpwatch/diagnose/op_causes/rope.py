"""Hypotheses for rope, read off the angle by which each pair was really turned."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations

import numpy as np

from ulpwatch.diagnose.failure import random_subset
from ulpwatch.diagnose.hypothesis import FITTED_COST, Hypothesis
from ulpwatch.diagnose.op_causes.intermediates import Intermediate
from ulpwatch.diagnose.op_causes.variants import fitted_parameter
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.errors import InputError
from ulpwatch.ops.rope import Rope
from ulpwatch.tensors.dtypes import Array, widen

# A position at which no angle wraps around.
_TINY_POSITION = 2.0**-40
_ROWS_FITTED = 32


@dataclass(frozen=True)
class RopeFamily:
    """Each row of the slice is one head of one token. A pair of elements is treated as a complex number."""

    op_slice: OpSlice
    op: Rope

    @cached_property
    def pair_columns(self) -> Array:
        """The columns of each pair's two elements."""
        columns = np.arange(2 * self.op.pair_count(self.op_slice.numbers.shape[1]))
        return columns.reshape(-1, 2).T if self.op.mode == "normal" else columns.reshape(2, -1)

    @cached_property
    def position_rows(self) -> Array:
        return self.op.position_rows(self.pair_columns.shape[1])

    @cached_property
    def positions(self) -> Array:
        """As [rows, pairs]."""
        return widen(self.op.pair_positions(self.op_slice.inputs))

    @cached_property
    def tokens(self) -> Array:
        return np.asarray(np.unravel_index(self.op_slice.numbers[:, 0], self.op_slice.failure.shape)[-3])

    @cached_property
    def pairs(self) -> Array:
        """The input's pairs, times the op's gain."""
        return np.asarray(self._paired(self.op_slice.wide["x"][:, 0]) * self._turn(self.op, 0.0))

    @cached_property
    def rotations(self) -> Array:
        """For each pair, a number whose angle is the kernel's rotation, and whose size is its weight in a
        fit.
        """
        return np.asarray(
            np.nan_to_num(
                self._paired(widen(self.op_slice.raw_actual)) * self.pairs.conj(), posinf=0, neginf=0
            )
        )

    @cached_property
    def frequencies(self) -> Array:
        return self._frequencies(self.op)

    def finish(self, turns: Array) -> Array:
        output, pairs = self.op_slice.wide["x"][:, 0].copy(), self.pairs * turns
        output[:, self.pair_columns[0]], output[:, self.pair_columns[1]] = pairs.real, pairs.imag
        return self.op_slice.at_elements(output)

    def hypotheses(self) -> Iterator[Hypothesis]:
        yield from self._other_positions()
        if self.op.has_sections:
            yield from self._other_position_rows()
            yield from self._other_sections()
        yield from self._restarts() if self.op.mode == "vision" else self._other_n_dims()
        for name in ("freq_base", "freq_scale"):
            yield from fitted_parameter(self.op_slice, name, self._fit(name))

    def _other_position_rows(self) -> Iterator[Hypothesis]:
        given, tokens = self.op_slice.whole.inputs["positions"], self.op_slice.failure.shape[-3]
        rows = given.reshape(-1, tokens)
        choices = {
            "the first row of positions in every section": rows[[0] * len(rows)],
            f"positions read as [tokens, {len(rows)}], not [{len(rows)}, tokens]": given.reshape(
                tokens, -1
            ).T,
        }
        for first, second in combinations(range(len(rows)), 2):
            swapped = rows.copy()
            swapped[[first, second]] = rows[[second, first]]
            choices[f"rows {first} and {second} of positions swapped"] = swapped
        for cost, (words, positions) in enumerate(choices.items()):
            prediction = self.op_slice.predict_whole(positions=positions)
            yield Hypothesis("formula", f"the output matches {words}", prediction, min(cost, 2))

    def _other_sections(self) -> Iterator[Hypothesis]:
        declared = np.array(self.op.sections)
        steps = np.eye(len(declared), dtype=int)
        choices = [
            declared // 2,
            declared * 2,
            *(declared + up - down for up, down in permutations(steps, 2)),
        ]
        for sections in choices:
            with suppress(InputError):
                other = Rope.parse({**dict(self.op), "sections": sections.tolist()})
                other.output_shape(self.op_slice.whole.types)
                clause = f"the output matches sections = {sections.tolist()}, not {declared.tolist()}"
                yield Hypothesis("formula", clause, self.op_slice.predict(other), 4)
        x, order = self.op_slice.wide["x"], np.arange(self.op_slice.numbers.shape[1])
        order[: self.pair_columns.size] = self.pair_columns.reshape(-1, 2).T.ravel()
        neighbours = self.op.reference({**self.op_slice.wide, "x": x[..., order]})[..., order.argsort()]
        clause = "the output matches neighbours paired, not the halves"
        yield Hypothesis("formula", clause, self.op_slice.at_elements(neighbours), 1)

    def _restarts(self) -> Iterator[Hypothesis]:
        unbroken = self.op.model_copy(
            update={"mode": "mrope", "n_dims": None, "freq_base": self.op.freq_base**2}
        )
        clause = "the output matches frequencies that do not start again in each section"
        yield Hypothesis("formula", clause, self.op_slice.predict(unbroken), 1)

    def _other_n_dims(self) -> Iterator[Hypothesis]:
        dim, rotated, x = self.op_slice.numbers.shape[1], self.pair_columns.size, self.op_slice.wide
        changed = np.flatnonzero((widen(self.op_slice.raw_actual) != x["x"][:, 0]).any(0))
        # The slowest pairs may turn too little to change, so the usual counts are tried too.
        counts = {
            int(changed.max(initial=0)) + 1,
            2 * rotated,
            rotated // 2,
            *(dim * n // 4 for n in (1, 2, 3, 4)),
        }
        for count in sorted({count + count % 2 for count in counts} - {0, rotated}):
            with suppress(InputError):
                other = self.op.model_copy(update={"n_dims": count})
                other.output_shape(self.op_slice.whole.types)
                prediction = self.op_slice.predict(other)
                yield Hypothesis(
                    "formula", f"the output matches n_dims = {count}, not {rotated}", prediction, 3
                )
        if rotated < dim:
            spaced = self.op.model_copy(update={"freq_base": self.op.freq_base ** (rotated / dim)})
            clause = f"the output matches frequencies spaced over all {dim:,} dims, not n_dims = {rotated:,}"
            yield Hypothesis("formula", clause, self.op_slice.predict(spaced))

    def intermediates(self) -> Iterator[Intermediate]:
        angles = self.positions * self.frequencies
        table = np.stack([np.cos(angles), np.sin(angles)])
        yield Intermediate("the positions", self.positions, self._at)
        yield Intermediate(
            "the frequencies",
            self.frequencies,
            lambda x: self.finish(np.exp(1j * self.positions * x)),
        )
        yield Intermediate("the angles", angles, lambda x: self.finish(np.exp(1j * x)))
        yield Intermediate("the sines and cosines", table, lambda x: self.finish(x[0] + 1j * x[1]))

    def _other_positions(self) -> Iterator[Hypothesis]:
        given, found = self.positions, self._implied_positions()
        offset = int(np.median(found - given))
        choices = {
            "each token's index in place of its position": (self.tokens[:, None], 2.0),
            "negated positions: each pair turns the wrong way": (-given, 0),
            f"positions that are {abs(offset):,} too {'high' if offset > 0 else 'low'}": (
                given + offset,
                FITTED_COST * (abs(offset) > 1),
            ),
        }
        for words, (positions, cost) in choices.items():
            yield Hypothesis("formula", f"the output matches {words}", self._at(positions), cost)
        other = found != given
        # Rows that were only copied seem to be at position 0, and are better told by their place.
        if found[other].any() and np.bincount(self.position_rows).max() >= 4:
            row, pair = np.argwhere(other)[0]
            clause = (
                f"the output matches other positions: token {self.tokens[row]:,} is turned "
                f"as at {found[row, pair]:,.0f}, not {given[row, pair]:,.0f}"
            )
            yield Hypothesis("formula", clause, self._at(found), 3 * FITTED_COST, yields_to=math.inf)

    def _implied_positions(self) -> Array:
        """The slowest pair gives a token's position roughly, and each faster one refines it."""
        tokens, rows = np.unique(self.tokens, return_inverse=True)
        rotations = np.zeros((len(tokens), len(self.frequencies)), complex)
        np.add.at(rotations, rows, self.rotations)
        found, evidence = np.zeros((2, 4, len(tokens)))
        found[self.position_rows, rows[:, None]] = self.positions
        for pair in random_subset(np.argsort(np.abs(self.frequencies)), 256):
            frequency, turn, own = self.frequencies[pair], rotations[:, pair], self.position_rows[pair]
            evidence[own] += np.abs(turn) * frequency**2
            missed = np.angle(turn * np.exp(-1j * frequency * found[own]))
            found[own] += np.nan_to_num(np.abs(turn) * frequency * missed / evidence[own], posinf=0, neginf=0)
        return np.asarray(np.rint(found)[self.position_rows, rows[:, None]])

    def _fit(self, name: str) -> float:
        rows = random_subset(np.flatnonzero(self.positions.any(1)), _ROWS_FITTED)

        def angles(logarithm: float) -> Array:
            op = self.op.model_copy(update={name: math.exp(logarithm)})
            return np.ravel(self.positions[rows] * self._frequencies(op))

        return math.exp(
            _unwrapping_fit(angles, math.log(getattr(self.op, name)), self.rotations[rows].ravel())
        )

    def _at(self, positions: Array) -> Array:
        return self.finish(np.exp(1j * positions * self.frequencies))

    def _frequencies(self, op: Rope) -> Array:
        return np.asarray(np.angle(self._turn(op, _TINY_POSITION) / self._turn(op, 0.0)) / _TINY_POSITION)

    def _turn(self, op: Rope, position: float) -> Array:
        """What `op` makes of the pair 1 + 0i."""
        ones = np.isin(np.arange(self.op_slice.numbers.shape[1]), self.pair_columns[0]).astype(float)
        inputs = {**self.op_slice.wide, "x": ones[None, None], "positions": np.full(4, position)}
        return self._paired(op.reference(inputs)[0, 0])

    def _paired(self, rows: Array) -> Array:
        return np.asarray(rows[..., self.pair_columns[0]] + 1j * rows[..., self.pair_columns[1]])


def _unwrapping_fit(angles: Callable[[float], Array], value: float, rotations: Array) -> float:
    """Gauss-Newton, first on the angles that move least with the value: those have not wrapped around."""
    for share in np.repeat([1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1], [8, 2, 2, 2, 1, 2]):
        now = angles(value)
        slopes = (angles(value + 1e-6) - now) / 1e-6
        moving = np.abs(slopes[np.isfinite(slopes) & (slopes != 0)])
        if not moving.size:
            break
        weights = np.abs(rotations) * slopes * (np.abs(slopes) <= np.quantile(moving, share))
        step = np.sum(weights * np.angle(rotations * np.exp(-1j * now))) / np.sum(weights * slopes)
        value = float(np.clip(value + np.clip(np.nan_to_num(step), -1, 1), -100, 100))
    return value
