"""Records assertions in this process, as the pytest plugin does for one test."""

from contextlib import contextmanager
from functools import cached_property

from ulpwatch.assertions.interception import intercepting
from ulpwatch.assertions.log import AssertionLog
from ulpwatch.assertions.reports import Judge
from ulpwatch.client.reporting import Reporter


class Recorded:
    def __init__(self):
        self.kept, self.judge = [], Judge(Reporter(2**20))
        self.log = AssertionLog(self.kept.append, self.judge.case_of, keeps_passes=True)

    @cached_property
    def cases(self):
        return [self.judge.case_of(assertion) for assertion in self.kept]

    @property
    def statuses(self):
        return [case.get("report", case)["status"] for case in self.cases]

    @property
    def report(self):
        (case,) = self.cases
        assert "report" in case, case
        return case["report"]

    @property
    def audit(self):
        return self.log.audit("/")


@contextmanager
def recording():
    recorded = Recorded()
    with intercepting(recorded.log.add):
        yield recorded


def passes(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except AssertionError:
        return False
    return True


def record(function, *args, **kwargs):
    """Records one call, and checks that its verdict is the one that the function gives when left alone."""
    alone = passes(function, *args, **kwargs)
    with recording() as recorded:
        assert passes(function, *args, **kwargs) == alone
    assert recorded.statuses == ["passed" if alone else "failed"]
    return recorded
