"""Finds the tests that would miss a wrong output, and a tolerance that would do for each.

docs/guides/pytest.md defines the terms.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ulpwatch.assertions.interception import Site
from ulpwatch.jsonable import Json

# A line that catches this relative error is strong, and its further calls need not be read.
_STRONG = 1e-3
# One that lets this through is weak. In between it is weak if it could be `_TIGHTER` times tighter.
_LOOSE, _TIGHTER = 0.05, 10
# The ratio of a suggested tolerance to the error seen: the first of these at which zeros fail.
_MARGINS = (4, 2)
# An error of this share of the largest expected value puts the output itself in doubt.
_SUSPECT = 0.1
# What float64 leaves of a difference that should be zero: a few hundred roundings of values near 1.
# Against an output of exact zeros, which may be a real fault, only a few roundings count as such.
_RESIDUE, _ROUNDING = 2.0**-44, 2.0**-50
# Figures are capped, so that JSON can hold them.
_LARGEST = 1e300
LINES_PER_TEST = 5


class Tolerance(NamedTuple):
    """`|actual - expected| <= atol + rtol |expected|`, and the keyword that stated it, with its value."""

    keyword: str
    rtol: float
    atol: float
    equal_nan: bool
    value: float = 0

    def lets_through(self, peak: float) -> float:
        """The largest uniform relative error that passes, where the expected values reach `peak`."""
        shares = self.rtol, self.atol / peak
        return min(max(shares) if self.in_ulps else sum(shares), _LARGEST)

    def passes_zeros(self, peak: float) -> bool:
        if self.in_ulps:
            # `nulp` multiplies the step at the value, which is over half an epsilon of it. `maxulp` counts.
            return peak <= self.atol or (self.keyword == "nulp" and self.rtol >= 2)
        if self.keyword == "decimal":
            return peak < self.atol
        # Significant digits follow the actual value too, and zero never has one right.
        return self.keyword != "significant" and self.lets_through(peak) >= 1

    @property
    def in_ulps(self) -> bool:
        """If so, `rtol` and `atol` are what that many steps come to for normal and for subnormal values."""
        return self.keyword in ("nulp", "maxulp")

    def __str__(self) -> str:
        if self.keyword == "rtol":
            return f"rtol={self.rtol:g}, atol={self.atol:g}"
        return f"{self.keyword}={self.value:g}"


class Errors(NamedTuple):
    """The largest of any element."""

    absolute: float
    relative: float


_NO_ERRORS = Errors(0.0, 0.0)


class Measurable(Protocol):
    """What the audit asks of two compared tensors. `operands.Pair` answers, with NumPy."""

    @property
    def tolerance(self) -> Tolerance: ...
    def peak(self) -> tuple[float, bool]: ...
    def errors(self) -> Errors: ...
    def step_at(self, value: int) -> float: ...
    def is_zero(self) -> bool: ...


@dataclass
class LineAudit:
    """All the calls that one test makes from one line. Together they are as strong as the strongest."""

    lets_through: float = math.inf
    zeros_pass: bool = True
    # That of the strongest call, with the size of its expected values.
    tolerance: Tolerance | None = None
    peak: float = 0.0
    errors: Errors = _NO_ERRORS
    # The coarsest steps of any call's dtype, at 1 and at 0.
    epsilon: float = math.ulp(1)
    smallest: float = 0.0

    @property
    def is_strong(self) -> bool:
        return self.lets_through < _STRONG

    def add(self, pair: Measurable) -> None:
        """Adds a pair that passed."""
        tolerance = pair.tolerance
        # An expected value of zero, as for a residual, says nothing of how strong the test is.
        peak, all_finite = pair.peak()
        lets_through = tolerance.lets_through(peak) if peak else math.inf
        if lets_through >= _STRONG and (tolerance.rtol or tolerance.atol):
            errors = pair.errors()
            self.errors = Errors(*map(max, self.errors, errors))
            # Nor does a zero that float64 missed, in which the two sides share no digit.
            if peak / 8 <= errors.absolute and peak <= _RESIDUE and (peak <= _ROUNDING or not pair.is_zero()):
                return
            self.epsilon = max(self.epsilon, pair.step_at(1))
            self.smallest = max(self.smallest, pair.step_at(0))
        if lets_through < self.lets_through:
            self.lets_through, self.tolerance, self.peak = lets_through, tolerance, peak
        if not all_finite or (peak and not tolerance.passes_zeros(peak)):
            self.zeros_pass = False

    def add_figures(self, lets_through: float, zeros_pass: bool) -> None:
        """Adds a call whose tolerance has no form that we could suggest."""
        self.lets_through = min(self.lets_through, lets_through, _LARGEST)
        self.zeros_pass &= zeros_pass

    def add_unknown(self) -> None:
        """Adds a call that was not read. It may be strong, and the audit claims only what it knows."""
        self.add_figures(0.0, False)

    def suggestion(self) -> Tolerance | None:
        """A tighter tolerance that every call passes with a margin, and that zeros fail."""
        # A tolerance that fitted so large an error would make a fault look accepted.
        if self.tolerance is None or self.errors.absolute >= _SUSPECT * self.peak:
            return None
        candidates = (each for margin in _MARGINS for each in self._with_margin(self.tolerance, margin))
        limit = min(self.lets_through, 0.9)
        return next((each for each in candidates if each.lets_through(self.peak) < limit), None)

    def _with_margin(self, stated: Tolerance, margin: float) -> Iterator[Tolerance]:
        """The forms that the tolerance could take, the best first."""
        # Another machine may round otherwise, so an exact match still gets room for one rounding.
        absolute = margin * max(
            self.errors.absolute, self.epsilon / 2 * self.peak, self.smallest, 1 / _LARGEST
        )
        relative = margin * max(self.errors.relative, self.epsilon / 2)
        if stated.keyword == "rtol":
            # Unless the errors do not follow the values, as in a sum whose terms cancel.
            if relative < 1 and (not stated.atol or relative <= 32 * absolute / self.peak):
                yield stated._replace(rtol=_round_up(relative), atol=0.0)
            if stated.atol and absolute < self.peak:
                yield stated._replace(rtol=0.0, atol=_round_up(absolute))
        elif stated.keyword == "decimal":
            digits = math.floor(-math.log10(min(absolute, _LARGEST) / 1.5))
            yield stated._replace(atol=1.5 * 10.0**-digits, value=digits)
        elif relative < 1 and stated.keyword == "significant":
            digits = math.floor(-math.log10(relative))
            yield stated._replace(atol=stated.atol * 10.0 ** (stated.value - digits), value=digits)
        elif relative < 1:
            # One ULP is at least half an epsilon of the value.
            ulps = _round_up(2 * relative / self.epsilon)
            yield stated._replace(
                rtol=ulps * self.epsilon, atol=stated.atol * ulps / stated.value, value=ulps
            )

    @property
    def is_weak(self) -> bool:
        if self.is_strong or self.lets_through == math.inf:
            return False
        if self.zeros_pass or self.lets_through >= _LOOSE:
            return True
        suggestion = self.suggestion()
        return suggestion is not None and _TIGHTER * suggestion.lets_through(self.peak) <= self.lets_through

    def to_dict(self, site: Site, root: str) -> Json:
        suggestion = self.suggestion()
        measured = {"largest_expected": self.peak, "largest_error": min(self.errors.absolute, _LARGEST)}
        return {
            "location": site.location(root),
            "assertion": site.assertion,
            "zeros_pass": self.zeros_pass,
            "lets_through": self.lets_through,
            "tolerance": self.tolerance and str(self.tolerance),
            "suggestion": suggestion and str(suggestion),
            **(measured if self.tolerance else dict.fromkeys(measured)),
        }


def audit_of_test(lines: Iterable[tuple[Site, LineAudit]], root: str) -> Json | None:
    """None if the test expects no value but zero. `lines` in the result is empty unless the test is weak."""
    informative = [(site, line) for site, line in lines if line.lets_through < math.inf]
    if not informative:
        return None
    strongest = min((line for _, line in informative), key=lambda line: line.lets_through)
    # Beside a strong line, only one that checks nothing at all is worth a reader's time.
    weak = [(site, x) for site, x in informative if x.zeros_pass or (strongest.is_weak and x.is_weak)]
    weak.sort(key=lambda entry: -entry[1].lets_through)
    return {
        "zeros_pass": all(line.zeros_pass and not line.is_strong for _, line in informative),
        "lets_through": strongest.lets_through if strongest.is_weak else None,
        "lines": [line.to_dict(site, root) for site, line in weak[:LINES_PER_TEST]],
    }


def audit_of_suite(tests: dict[str, Json]) -> Json:
    """Ranks the weak tests, the weakest first. `tests` has what `audit_of_test` returned, by name."""
    weak = [{"name": name, **test} for name, test in sorted(tests.items()) if test["lines"]]
    weak.sort(key=lambda x: (not x["zeros_pass"], -(x["lets_through"] or 0), -x["lines"][0]["lets_through"]))
    zeros_pass = sum(test["zeros_pass"] for test in weak)
    return {"audited": len(tests), "zeros_pass": zeros_pass, "weak": len(weak), "tests": weak}


def shortlist(tests: list[Json], count: int) -> list[Json]:
    """The first `count` of the ranked tests, but with no test's parameters crowding out another test."""
    seen: Counter[str] = Counter()
    turns = []
    for rank, test in enumerate(tests):
        function = test["name"].partition("[")[0]
        turns.append((seen[function], rank))
        seen[function] += 1
    return [tests[rank] for rank in sorted(rank for _, rank in sorted(turns)[:count])]


def audit_headline(audit: Json) -> str:
    audited = f"{audit['audited']:,} passing test{'s' * (audit['audited'] != 1)}"
    others = audit["weak"] - audit["zeros_pass"]
    more = f" {others:,} {'more ' * bool(audit['zeros_pass'])}{'is' if others == 1 else 'are'} weak."
    return f"All zeros would pass {audit['zeros_pass'] or 'none'} of {audited}.{more if others else ''}"


def describe_test(test: Json) -> str:
    if test["lets_through"] is None:
        return "zeros would pass a line, though not the whole test"
    size = f"lets through an error of {percent(test['lets_through'])}"
    return f"all zeros would pass; it {size}" if test["zeros_pass"] else size


def describe_line(line: Json, test: Json) -> Iterator[str]:
    """What the line allows, and then the advice."""
    stated = f"{line['assertion'].rpartition('.')[2]}({line['tolerance'] or ''})".removesuffix("()")
    share = (
        ""
        if line["lets_through"] == test["lets_through"]
        else f" lets through {percent(line['lets_through'])}"
    )
    if line["tolerance"] is None:
        yield f"{line['location']}: {stated}{share}"
        return
    yield f"{line['location']}: {stated} on values up to {line['largest_expected']:.2g}{share}"
    error = f"the largest error is {line['largest_error']:.2g}"
    if line["suggestion"]:
        yield f"{error}, so {line['suggestion']} would do"
    else:
        yield f"{error}, which {why_no_suggestion(line)}"


def why_no_suggestion(line: Json) -> str:
    """An error far below the values is no sign of a fault: a coarse dtype or keyword may be the limit."""
    if (line["largest_error"] or 0) < _SUSPECT * (line["largest_expected"] or 0):
        return "leaves no room for a tighter tolerance in this dtype and form"
    return "is too large for a tighter tolerance: check the output"


def percent(share: float) -> str:
    """A relative error. From ten times the value on, a factor is easier to read."""
    if share < 10:
        return f"{float(f'{100 * share:.2g}'):g}%"
    return f"{float(f'{share:.2g}'):,g} times the values"


def _round_up(value: float) -> float:
    """To one significant digit."""
    exponent = math.floor(math.log10(value))
    return float(f"{math.ceil(value / 10.0**exponent)}e{exponent}")
