"""The audit that a pytest session posts with its run. `ulpwatch.assertions.audit` makes it."""

from typing import Annotated, Self

from pydantic import Field, StrictBool, model_validator

from ulpwatch.assertions.audit import LINES_PER_TEST
from ulpwatch.client.reporting import MAX_WEAK_TESTS
from ulpwatch.errors import InputError
from ulpwatch.report.schema import Count
from ulpwatch.validation import Label, Model, NonNegative


class WeakLineIn(Model):
    location: Label
    assertion: Label
    zeros_pass: StrictBool
    lets_through: NonNegative
    tolerance: Label | None = None
    suggestion: Label | None = None
    largest_expected: NonNegative | None = None
    largest_error: NonNegative | None = None


class WeakTestIn(Model):
    name: Label
    zeros_pass: StrictBool
    lets_through: NonNegative | None = None
    lines: Annotated[list[WeakLineIn], Field(min_length=1, max_length=LINES_PER_TEST)]


class AuditIn(Model):
    audited: Count
    zeros_pass: Count
    weak: Count
    tests: Annotated[list[WeakTestIn], Field(max_length=MAX_WEAK_TESTS)]

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if not max(self.zeros_pass, len(self.tests)) <= self.weak <= self.audited:
            raise InputError(
                "expected at least `zeros_pass` and the tests listed, and at most `audited`", "weak"
            )
        return self
