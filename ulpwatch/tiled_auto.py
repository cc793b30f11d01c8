"""The rule `auto` for an output that is too large to hold its whole budget.

The scan reads the noise band by band, and each band is derived when it is first read. The rest of the budget
is kept only at the elements that the bias test samples. Anything else, such as the worst element's terms,
is derived again for just those elements.
"""

import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, cast

import numpy as np
from pydantic import PrivateAttr

from ulpwatch.error_model.budget import SIGNIFICAND_BINS, Budget, Emulation
from ulpwatch.ops.base import sanitise_noise
from ulpwatch.ops.tiles import Tile, Tiling, shape_of
from ulpwatch.report.model import Verdict
from ulpwatch.rules.auto import BIAS_SAMPLE, Auto, aux_tensors_of
from ulpwatch.rules.base import EvaluatedOp, Evidence
from ulpwatch.rules.lookalikes import lookalike_of
from ulpwatch.tensors.arrays import asarray, zeros
from ulpwatch.tensors.compared import SAMPLE_ELEMENTS, ComparedTensors
from ulpwatch.tensors.dtypes import Array, DType, Index, Shape
from ulpwatch.tensors.parallel import Slicer, map_pieces
from ulpwatch.tensors.rounding import keep_subnormals

# The noise of this many elements is held, in the bands that were read last.
HELD_ELEMENTS = 2**23
# The auxiliary tensors that are read at every element.
_SCANNED = ("noise", "noise.flush")


class TiledAuto(Auto):
    """Gives the verdict that `Auto` gives with whole auxiliary tensors."""

    _budget: "TiledBudget | None" = PrivateAttr(None)

    @classmethod
    def of(cls, budget: "TiledBudget") -> Self:
        lookalike = budget.lookalike and budget.lookalike._replace(predict=budget.predict_lookalike)
        rule = cls().with_op(budget.tiling.bound_op, budget.emulations, lookalike)
        rule._budget = budget
        return rule

    def conclude(self, evidence: Evidence) -> Verdict:
        whole = self._with_whole_budget(evidence)
        if whole is not evidence and evidence.worst_block:
            # The noise alone finds the worst element, so that only its own terms are derived again.
            number = self.worst_number(evidence)
            whole = replace(whole, worst_block=range(number, number + 1))
        return super().conclude(whole)

    def sensitivity(self, evidence: Evidence, verdict: Verdict) -> float:
        return super().sensitivity(self._with_whole_budget(evidence), verdict)

    def _with_whole_budget(self, evidence: Evidence) -> Evidence:
        """The scan gets only the noise. A sample comes with the whole budget already."""
        if self._budget is None or not isinstance(evidence.compared.aux_tensors["noise"], _BudgetTensor):
            return evidence
        return replace(evidence, compared=replace(evidence.compared, aux_tensors=self._budget.all_tensors()))


class _Known(NamedTuple):
    """Flat tensors at the elements with these sorted row-major numbers."""

    numbers: Array
    tensors: dict[str, Array]

    def fill(self, name: str, numbers: Array, result: Array, missing: Array) -> None:
        """Writes what is known of the `missing` elements to `result`, and clears them from that mask."""
        if self.numbers.size:
            places = np.minimum(np.searchsorted(self.numbers, numbers), self.numbers.size - 1)
            found = missing & (self.numbers[places] == numbers)
            result[found] = self.tensors[name][places[found]] if name in self.tensors else 0
            missing &= ~found


class TiledBudget:
    """An op's budget as auxiliary tensors. `expected` is the whole reference, or None for a sample."""

    def __init__(self, tiling: Tiling, dtype: DType, expected: Array | None) -> None:
        tiling.survey()
        self.tiling, self._dtype, self._expected, self._shape = tiling, dtype, expected, tiling.shape
        whole = EvaluatedOp(tiling.bound_op, tiling.inputs, np.zeros(()), dtype)
        self.lookalike = lookalike_of(whole, tiling.bound_op.arithmetic(dtype))
        self._bands = tiling.bands
        self._edges = np.cumsum([0, *(math.prod(shape_of(band)) for band in self._bands)])
        self._held: dict[int, dict[str, Array]] = {}
        self._unseen = set(range(len(self._bands)))
        # These grow with each tile that is seen: the budget's counts, and its parts at the sampled elements.
        self._counts, self._shared_counts = np.zeros((2, SIGNIFICAND_BINS))
        self._sampled_numbers, self._sampled_parts = self._sample_numbers(), dict[str, Array]()
        self._sampled = self._latest = _Known(np.zeros(0, np.intp), {})
        # The scan reads from several threads.
        self._lock = threading.Lock()

    def scanned_tensors(self) -> dict[str, Array]:
        return {name: cast(Array, _BudgetTensor(self, name)) for name in _SCANNED}

    def all_tensors(self) -> dict[str, Array]:
        """Which there are is known only once every band has been derived, as it has after the scan."""
        with self._lock:
            for number in sorted(self._unseen):
                self._band(number)
        return {name: cast(Array, _BudgetTensor(self, name)) for name in self._sampled.tensors}

    def sample(self, index: Index) -> tuple[Array, dict[str, Array]]:
        """The reference and every auxiliary tensor at `index`."""

        def evaluate(tile: Tile, own: Index) -> dict[str, Array]:
            evaluated = self._evaluated(tile)
            budget = self._budget_of(evaluated, counted=True)
            return {"": evaluated.reference[own], **_parts_at(evaluated, budget, own)}

        self._sampled_parts = self.tiling.gather(index, evaluate)
        return self._sampled_parts.pop(""), self._aux_tensors(self._sampled_parts)

    def run(self, name: str, start: int, stop: int) -> Array:
        """The elements from `start` to `stop`, in row-major order."""
        if name not in _SCANNED:
            return self.take(name, np.arange(start, stop))
        first, last = (np.searchsorted(self._edges, [start, stop - 1], "right") - 1).tolist()
        with self._lock:
            parts = [
                self._band(number)[name][max(start - self._edges[number], 0) : stop - self._edges[number]]
                for number in range(first, last + 1)
            ]
        return parts[0] if first == last else np.concatenate(parts)

    def take(self, name: str, numbers: Array) -> Array:
        """The elements with these row-major numbers."""
        result, missing = np.zeros(numbers.shape, _dtype_of(name)), np.ones(numbers.shape, bool)
        with self._lock:
            for number, band in self._held.items() if name in _SCANNED else ():
                inside = (self._edges[number] <= numbers) & (numbers < self._edges[number + 1])
                result[inside], missing[inside] = band[name][numbers[inside] - self._edges[number]], False
            for known in (self._sampled, self._latest):
                known.fill(name, numbers, result, missing)
            if missing.any():
                self._latest = self._derived(np.unique(numbers[missing]))
                self._latest.fill(name, numbers, result, missing)
        return result

    def emulations(self, at: Slicer) -> Iterator[Emulation]:
        """As `Op.emulations`. Every tile gives the same kinds, in the same order."""

        def evaluate(tile: Tile, own: Index) -> dict[tuple[int, int], Array | float]:
            def pick(values: Array | float) -> Array:
                return np.asarray(np.broadcast_to(values, tile.bound_op.output_shape)[own])

            kinds = tile.bound_op.op.emulations(tile.inputs, tile.bound_op.arithmetic(self._dtype), pick)
            return {(kind, field): x for kind, fields in enumerate(kinds) for field, x in enumerate(fields)}

        if "intermediate" in self._sampled_parts:
            found = self.tiling.gather(tuple(map(at, np.indices(self._shape, sparse=True))), evaluate)
            yield from (Emulation(found[kind, 0], found[kind, 1]) for kind in range(len(found) // 2))

    def predict_lookalike(self, index: Index) -> tuple[Array, Array, Array]:
        def evaluate(tile: Tile, own: Index) -> dict[int, Array | float]:
            lookalike = lookalike_of(self._evaluated(tile), tile.bound_op.arithmetic(self._dtype))
            assert lookalike is not None
            return dict(enumerate(lookalike.predict(own)))

        right, wrong, error = self.tiling.gather(index, evaluate).values()
        return right, wrong, error

    def _sample_numbers(self) -> Array:
        if self._expected is None:
            return np.zeros(0, np.intp)
        compared = ComparedTensors(self._expected, self._expected)
        counts = {BIAS_SAMPLE, SAMPLE_ELEMENTS, self.lookalike.elements if self.lookalike else BIAS_SAMPLE}
        samples = map(compared.sample_numbers, counts)
        return np.unique(
            np.concatenate([np.arange(self._expected.size) if x is None else x for x in samples])
        )

    def _band(self, number: int) -> dict[str, Array]:
        if number not in self._held:
            sizes = np.diff(self._edges)
            while self._held and sizes[[number, *self._held]].sum() > HELD_ELEMENTS:
                del self._held[next(iter(self._held))]
            found, nothing = self._derived_band(number), np.broadcast_to(0.0, sizes[number])
            self._held[number] = {
                name: found[name].ravel() if name in found else nothing for name in _SCANNED
            }
        return self._held[number]

    @keep_subnormals()
    @np.errstate(all="ignore")
    def _derived_band(self, number: int) -> dict[str, Array]:
        """Leaves out a tensor that is zero throughout."""
        band, tensors, is_new = self._bands[number], dict[str, Array](), number in self._unseen
        for tile in self.tiling.tiles(band):
            spans = zip(tile.region, band, strict=True)
            where = tuple(slice(own.start - span.start, own.stop - span.start) for own, span in spans)
            for name, values in self._scanned(tile, number if is_new else None).items():
                if values.any():
                    if name not in tensors:
                        tensors[name] = zeros(shape_of(band), values)
                    tensors[name][where] = values
        self._unseen.discard(number)
        if is_new and not self._unseen:
            self._sampled = _Known(self._sampled_numbers, self._aux_tensors(self._sampled_parts))
        return tensors

    def _scanned(self, tile: Tile, new_band: int | None) -> dict[str, Array]:
        """The tile's `_SCANNED` tensors. In a band that is new, this also keeps the sampled parts."""
        evaluated = self._evaluated(tile)
        budget = self._budget_of(evaluated, counted=new_band is not None)
        if new_band is not None:
            first, last = np.searchsorted(self._sampled_numbers, self._edges[new_band : new_band + 2])
            spans = list(
                zip(
                    np.unravel_index(self._sampled_numbers[first:last], self._shape), tile.region, strict=True
                )
            )
            inside = np.flatnonzero(np.all([(x.start <= axis) & (axis < x.stop) for axis, x in spans], 0))
            own = tuple(axis[inside] - span.start for axis, span in spans)
            for name, values in _parts_at(evaluated, budget, own).items():
                if name not in self._sampled_parts:
                    self._sampled_parts[name] = np.zeros(self._sampled_numbers.size, _dtype_of(name))
                self._sampled_parts[name][first + inside] = values
        shape = np.broadcast_shapes(*map(np.shape, budget.terms.values()))
        noise = map_pieces(shape, lambda cut: {"noise": sanitise_noise(budget.mapped(cut).noise)})
        return noise | {"noise.flush": asarray(budget.parts.get("flush", 0.0))}

    @keep_subnormals()
    @np.errstate(all="ignore")
    def _derived(self, numbers: Array) -> _Known:
        def evaluate(tile: Tile, own: Index) -> dict[str, Array]:
            evaluated = self._evaluated(tile)
            return _parts_at(evaluated, self._budget_of(evaluated, counted=False), own)

        parts = self.tiling.gather(np.unravel_index(numbers, self._shape), evaluate)
        return _Known(numbers, self._aux_tensors(parts))

    def _evaluated(self, tile: Tile) -> EvaluatedOp:
        whole = self._expected
        reference = tile.bound_op.reference(tile.inputs, self._dtype) if whole is None else whole[tile.region]
        return EvaluatedOp(tile.bound_op, tile.inputs, reference, self._dtype)

    def _budget_of(self, evaluated: EvaluatedOp, counted: bool) -> Budget:
        budget = evaluated.bound_op.budget(evaluated.inputs, evaluated.reference, self._dtype)
        for total, counts in ((self._counts, budget.counts), (self._shared_counts, budget.shared_counts)):
            if counted and counts is not None:
                total += np.asarray(counts)
        return budget

    def _aux_tensors(self, parts: dict[str, Array]) -> dict[str, Array]:
        """Those that `Auto.bind` gives, from flat `_parts_at` and the counts of all the tiles."""
        sizes = {name: x for name, x in parts.items() if name != "out_of_range"}
        tensors = aux_tensors_of(
            Budget(self._counts, self._shared_counts, **sizes), parts.get("out_of_range")
        )
        return {name: np.broadcast_to(x, tensors["noise"].shape) for name, x in tensors.items()}


def _parts_at(evaluated: EvaluatedOp, budget: Budget, index: Index) -> dict[str, Array]:
    """The budget's parts at some of a tile's elements, and the op's `out_of_range`."""
    bound_op, reference = evaluated.bound_op, evaluated.reference
    lost = bound_op.op.out_of_range(evaluated.inputs, reference, bound_op.arithmetic(evaluated.dtype))
    parts = budget.parts | ({} if lost is None else {"out_of_range": lost})
    return {name: np.broadcast_to(size, reference.shape)[index] for name, size in parts.items()}


class _BudgetTensor:
    """One auxiliary tensor, which is derived where it is indexed. It supports only what a comparison uses."""

    flags = SimpleNamespace(c_contiguous=False)

    def __init__(self, budget: TiledBudget, name: str) -> None:
        self._budget, self._name, self.shape, self.dtype = budget, name, budget.tiling.shape, _dtype_of(name)
        self.ndim, self.size, self.itemsize = len(self.shape), math.prod(self.shape), self.dtype.itemsize

    def __getitem__(self, key: tuple[Any, ...]) -> Array:
        """`key` has an array for each axis, or is one of `row_major_pieces`."""
        key = tuple(part for part in key if part is not Ellipsis) or (slice(None),)
        if not isinstance(key[-1], slice):
            return self._budget.take(self._name, asarray(np.ravel_multi_index(key, self.shape)))
        *outer, span = key
        inner, (first, end, _) = self.shape[len(key) :], span.indices(self.shape[len(outer)])
        start = int(np.ravel_multi_index((*outer, first), self.shape[: len(key)])) * math.prod(inner)
        return self._budget.run(self._name, start, start + (end - first) * math.prod(inner)).reshape(
            -1, *inner
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[()], dtype)

    def transpose(self, order: Shape) -> "Array | Self":
        """In any other order than the bands', they would be derived again and again."""
        return self if list(order) == sorted(order) else asarray(self).transpose(order)


def _dtype_of(name: str) -> DType:
    return np.dtype(bool if name == "out_of_range" else np.float64)
