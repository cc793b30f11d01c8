"""What history says of one result, and the result that it is compared with."""

from dataclasses import dataclass

from sqlalchemy.orm import Session

from ulpwatch_server.history.changes import changes_of_result
from ulpwatch_server.history.lines import commit_line
from ulpwatch_server.history.models import Acknowledgement
from ulpwatch_server.history.timeline import Blame, blame
from ulpwatch_server.history.transitions import Change
from ulpwatch_server.results.evidence import View, view_of
from ulpwatch_server.results.models import Result
from ulpwatch_server.results.queries import get_result


@dataclass(frozen=True)
class Standing:
    # By the list of the run's changes that the result is in.
    changes: dict[str, Change]
    blame: Blame
    acknowledgement: Acknowledgement | None
    baseline: Result | None
    # The kind of acknowledgement that the result can be given.
    offer: str | None


def standing_of(session: Session, result: Result) -> Standing:
    run = result.run
    changes, at_baseline = changes_of_result(session, run, result.series_id)
    record = next((change.acknowledgement for change in changes.values() if change.acknowledgement), None)
    broken = any(change.after and change.after.broken for change in changes.values())
    offer = "known_failure" if broken else "accepted_drift" if "drifted" in changes else None
    since = Blame()
    if broken and run.commit:
        since = blame(session, commit_line(session, run.commit), result.series_id)
    before = next((change.before for change in changes.values() if change.before), at_baseline)
    return Standing(
        changes, since, record, before and get_result(session, before.id), None if record else offer
    )


def baseline_view(session: Session, standing: Standing, view: View) -> View | None:
    """The same part of the baseline, if both have a heatmap."""
    before = standing.baseline
    if before is None or before.report is None or (view.part and view.part not in before.report["parts"]):
        return None
    old = view_of(session, before, view.part or "")
    return old if old.heatmap_id and view.heatmap_id else None
