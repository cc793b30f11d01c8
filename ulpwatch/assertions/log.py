"""The assertions of one test: what is kept of each, within limits on time, memory and results.

Little is done while the test runs. Tensors are copied, and judged when the test has ended.
"""

import hashlib
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from ulpwatch.assertions.audit import LineAudit, Tolerance, audit_of_test
from ulpwatch.assertions.interception import Site, own_site
from ulpwatch.jsonable import Json

if TYPE_CHECKING:
    from ulpwatch.api import Comparison
    from ulpwatch.assertions.operands import Pair

# A line's further calls share one result. Further failures get their own, but only the latest has figures.
RESULTS_PER_LINE = 32
# Past this many bytes of copies, an assertion is judged at once.
_HELD_BYTES = 2**27
_MESSAGE_LENGTH = 2000
_PLAIN_TYPES = frozenset({int, bool, str, type})


@dataclass(eq=False)
class Assertion:
    """One call, with the verdict that its own library gave."""

    site: Site
    passed: bool
    # The library's own, if it failed.
    message: str = ""
    pairs: Sequence["Pair"] = ()
    # Why there are no pairs.
    unread: str = "it compares no numbers"
    # It failed inside `pytest.raises`, and so as the test wanted.
    expected_to_fail: bool = False
    # If it stands for the rest of a loop: how many calls, and a digest of all that they expected.
    calls: int = 1
    inputs: str | None = None
    # Set once it is judged, when its pairs are dropped.
    case: Json | None = None

    @property
    def status(self) -> str:
        return "passed" if self.passed else "failed"

    @property
    def nbytes(self) -> int:
        return sum(pair.actual.nbytes + pair.expected.nbytes for pair in self.pairs)


@dataclass(eq=False)
class _Line:
    audit: LineAudit = field(default_factory=LineAudit)
    kept: int = 0
    # The result that stands for the calls past the limit, and the share of its tolerance that it used.
    rest: Assertion | None = None
    rest_usage: float = -1.0
    rest_inputs: Any = field(default_factory=hashlib.sha256)
    latest_failure: Assertion | None = None


class AssertionLog:
    """`keep` receives each assertion that is to be a result. `judge` replaces one's pairs by its case.

    Unless `keeps_passes`, a pass is only audited.
    """

    def __init__(
        self, keep: Callable[[Assertion], None], judge: Callable[[Assertion], object], keeps_passes: bool
    ) -> None:
        self._keep, self._judge, self._keeps_passes = keep, judge, keeps_passes
        self._lines: dict[Site, _Line] = {}
        self._held_bytes = 0
        self._lock = threading.RLock()
        self.passes = 0

    def add(
        self, site: Site, args: Sequence[Any], kwargs: dict[str, Any], error: AssertionError | None
    ) -> Assertion | None:
        """Returns the result that a failure went into."""
        with self._lock:
            line = self._lines.get(site) or self._lines.setdefault(site, _Line())
            self.passes += error is None
            if error is None and not self._keeps_passes and (line.audit.is_strong or _is_plain(site, args)):
                return None
            assertion = Assertion(site, error is None)
            try:
                assertion.message = "" if error is None else str(error).strip()[:_MESSAGE_LENGTH]
                assertion.pairs = _reader()(site.assertion, args, kwargs)
                for pair in assertion.pairs if error is None else ():
                    if not line.audit.is_strong:
                        line.audit.add(pair)
            # Whatever stops us from reading it, the verdict is still recorded.
            except Exception as reason:
                assertion.pairs, assertion.unread = (), str(reason)
                line.audit.add_unknown()
            if error is not None:
                return self._add_result(line, assertion)
            if self._keeps_passes:
                self._add_result(line, assertion)
            return None

    def audit_comparison(self, comparison: "Comparison") -> None:
        """Audits a pass of one of ulpwatch's own functions, which has its report already."""
        from ulpwatch.assertions.operands import Pair

        site = own_site(sys._getframe())
        with self._lock:
            audit = self._lines.setdefault(site, _Line()).audit
            for report, actual, expected, *_ in comparison.outputs.values():
                rules, params = [check.rule for check in report.checks], report.checks[0].params
                zeros_pass = any(warning.code == "vacuous" for warning in report.warnings)
                # A derived tolerance is as tight as the arithmetic allows.
                if audit.is_strong or "auto" in rules or "derived" in report.checks[0].details:
                    audit.add_unknown()
                elif rules == ["allclose"] and expected is not None:
                    tolerance = Tolerance("rtol", params["rtol"], params["atol"], params["equal_nan"])
                    audit.add(Pair("", actual, expected, tolerance))
                elif report.sensitivity is not None or zeros_pass:
                    audit.add_figures(report.sensitivity or float(zeros_pass), zeros_pass)

    def audit(self, root: str) -> Json | None:
        """Files are named relative to the folder `root`."""
        with self._lock:
            return audit_of_test(((site, line.audit) for site, line in self._lines.items()), root)

    def release(self) -> None:
        """Call it before the kept assertions are judged. None of them changes afterwards."""
        with self._lock:
            self._held_bytes = 0
            for line in self._lines.values():
                line.rest, line.rest_usage, line.latest_failure = None, -1.0, None

    def _add_result(self, line: _Line, assertion: Assertion) -> Assertion:
        """Returns the result that the assertion went into."""
        if line.kept < RESULTS_PER_LINE:
            line.kept += 1
        elif line.rest is None or line.rest.passed:
            return self._add_to_rest(line, assertion)
        elif assertion.passed:
            return line.rest
        else:
            if (earlier := line.latest_failure) is not None:
                self._held_bytes -= earlier.nbytes
                earlier.pairs, earlier.unread = (), f"this line has more than {RESULTS_PER_LINE} results"
            line.latest_failure = assertion
        self._hold(assertion)
        self._keep(assertion)
        return assertion

    def _add_to_rest(self, line: _Line, assertion: Assertion) -> Assertion:
        """The rest of a loop is its first failure, or else the pass that came closest to its limit."""
        if line.rest is None:
            line.rest = replace(assertion, pairs=(), calls=0)
            self._keep(line.rest)
        rest = line.rest
        for pair in assertion.pairs:
            line.rest_inputs.update(pair.expected.tobytes())
        rest.calls, rest.inputs = rest.calls + 1, line.rest_inputs.hexdigest()
        usage = max((pair.usage() for pair in assertion.pairs), default=-1.0)
        if usage > line.rest_usage or not assertion.passed:
            self._held_bytes -= rest.nbytes
            line.rest_usage, rest.pairs, rest.case = usage, assertion.pairs, None
            rest.passed, rest.message, rest.unread = assertion.passed, assertion.message, assertion.unread
            self._hold(rest)
        return rest

    def _hold(self, assertion: Assertion) -> None:
        """The test may change its tensors, or count the references to them."""
        if self._held_bytes + assertion.nbytes > _HELD_BYTES:
            self._judge(assertion)
            return
        try:
            assertion.pairs = [pair.copy() for pair in assertion.pairs]
        except MemoryError:
            assertion.pairs, assertion.unread = (), "there was no memory for a copy"
        self._held_bytes += assertion.nbytes


def _is_plain(site: Site, args: Sequence[Any]) -> bool:
    """A quick test for the commonest calls that the audit ignores: equal counts, shapes or text."""
    if site.assertion != "numpy.testing.assert_equal" or not args:
        return False
    return _PLAIN_TYPES.issuperset(map(type, args[0] if type(args[0]) is tuple else args[:1]))


@cache
def _reader() -> Callable[..., list["Pair"]]:
    # Imported late, since a suite may need to load NumPy itself, after setting its environment.
    from ulpwatch.assertions.operands import read_call

    return read_call
