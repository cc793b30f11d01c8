"""The labels that a result is filed under, and the digests that show what changed between two results."""

import hashlib
import json
from collections.abc import Collection

from ulpwatch.cases.plan import CasePlan
from ulpwatch.cases.reported import ReportedCase
from ulpwatch.cases.schema import NO_BACKEND, Case
from ulpwatch.jsonable import Json

# Given an op, TOSA's rules derive these params from its inputs.
DERIVED_FROM_INPUTS = {"ks", "ksb", "abs_bound", "variance_bound", "n"}
_CHECK_SETTINGS = {
    "precision",
    "elements_to_validate",
    "bounds_check",
    "guard_mode",
    "reference_dtype",
    "repeat",
}


def backend_of(case: Case) -> str:
    return case.kernels[0].backend if case.kernels else NO_BACKEND


def device_label(case: Case | ReportedCase, run_device: str | None) -> str:
    """The stable name under which a result's history is followed."""
    return case.device or run_device or (backend_of(case) if isinstance(case, Case) else NO_BACKEND)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def kernel_digest(case: Case) -> str | None:
    return digest([kernel.given() for kernel in case.kernels]) if case.kernels else None


def checks_digest(plan: CasePlan) -> str:
    """Changes whenever anything that decides the tolerance changes."""
    return digest(
        {
            "rules": [
                [{"rule": rule.name, **rule.model_dump()} for rule in x.rules] for x in plan.outputs.values()
            ],
            "settings": plan.case.model_dump(include=_CHECK_SETTINGS, exclude_defaults=True),
            "reference": plan.case.reference and plan.case.reference.given(),
            "members": [checks_digest(member) for member in plan.members.values()],
        }
    )


def asked_params(params: Json, details: Json, derived: Collection[str] = ()) -> Json:
    """A check's params, without those that were derived from the data."""
    return {key: params[key] for key in params.keys() - {*derived, *details.get("derived", ())}}


def reported_checks_digest(case: ReportedCase) -> str:
    """`checks_digest` for a case that was judged elsewhere. It leaves out all that depends on the data."""
    reports = {"": case.report, **case.report.parts} if case.report else {}
    derived = DERIVED_FROM_INPUTS if case.op else set()
    asked = {
        name: {
            # Nobody chooses a layer's rule: it depends on which of its tensors is the worst.
            "rules": [
                [x.rule, asked_params(x.params, x.details, derived)] for x in part.checks if not part.layer
            ],
            "step": part.sampling and part.sampling.step,
        }
        for name, part in reports.items()
        # A group's own entry is a copy of whichever part failed, so it is left out.
        if part.shows is None
    }
    return digest({"parts": asked, "beyond": case.digests.checks})
