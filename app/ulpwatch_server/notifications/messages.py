"""Writes a run's news as one short message in plain text."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from ulpwatch.client.run_summary import describe_commit
from ulpwatch_server.db.engine import in_ids
from ulpwatch_server.db.tables import Result, Run
from ulpwatch_server.history.changes import describe_conditions
from ulpwatch_server.history.transitions import Change
from ulpwatch_server.results.recording import UNKNOWN_CAUSE, one_line

# Discord takes 2,000 characters, with the title.
MAX_BODY_LENGTH = 1800
_MOST_ENTRIES = 8
_NAMES_PER_ENTRY = 3
_NAME_LENGTH, _REASON_LENGTH = 100, 200
# Chat services find mentions and markup even in plain text, and share no way to escape them. So those
# characters give way to ones that look alike.
_LOOKALIKES = str.maketrans("@<>&*~`|\\", "\uff20\u2039\u203a\uff06\u2217\u223c\u02cb\u2223\u2216")
_EMPHASIS = re.compile(r"(?<!\w)_+|_+(?!\w)|__+")
_LINK = re.compile(r"(?<=\])(?=\()|(?<=:)(?=//)")


class News(NamedTuple):
    broke: list[Change]
    drifted: list[Change]
    fixed: list[Change]
    # Failures whose cases were retired.
    removed: Sequence[Change] = ()
    # The branch's other failures.
    still_failing: int = 0


class Message(NamedTuple):
    title: str
    body: str
    # Apprise's type of notification, which picks the colour or icon.
    kind: str


class _Entry(NamedTuple):
    """Cases that changed in the same way. The reason and the link are those of the first."""

    changes: list[Change]
    reason: str


def as_text(text: str, length: int) -> str:
    """Makes a user's text one line that mentions nobody, and holds no markup or link."""
    line = _EMPHASIS.sub(
        lambda found: "\uff3f" * len(found[0]), one_line(text, length).translate(_LOOKALIKES)
    )
    return _LINK.sub(" ", line)


def write_message(session: Session, run: Run, news: News, base_url: str) -> Message:
    event, kind = _event(news)
    title = f"{run.project.name}: {run.branch or 'the default branch'}"
    commit = describe_commit({"commit": run.commit and run.commit.sha, "branch": None})
    # The link comes first, since some services take only a few lines.
    opening = f"Commit {as_text(commit, _NAME_LENGTH)}: {base_url}/runs/{run.id}"
    closing = [f"Still failing: {news.still_failing:,}"] if news.still_failing else []
    sections = {
        "New failures": _failures(session, news.broke),
        "Drifted": _drifts(news.drifted),
        "Fixed": _fixes(news.fixed),
        "Removed": [_Entry(list(news.removed), "Failed, and no longer tested.")] if news.removed else [],
    }
    for most in range(_MOST_ENTRIES, -1, -1):
        listed = (_section(name, entries, most, base_url) for name, entries in sections.items() if entries)
        if len(body := "\n\n".join([opening, *listed, *closing])) <= MAX_BODY_LENGTH:
            break
    return Message(f"{as_text(title, 150)} {event}", body, kind)


def _event(news: News) -> tuple[str, str]:
    if news.broke:
        return "broke", "failure"
    if news.drifted:
        return "drifted", "warning"
    return ("partly recovered", "info") if news.still_failing else ("recovered", "success")


def _failures(session: Session, changes: Sequence[Change]) -> list[_Entry]:
    """An entry for each cause, the commonest first."""
    by_id = {change.after.id: change for change in changes if change.after}
    causes = select(Result.id, func.coalesce(Result.error_kind, Result.cause)).where(in_ids(Result.id, by_id))
    groups = defaultdict(list)
    for result_id, cause in session.execute(causes.order_by(Result.id)):
        groups[cause].append(result_id)
    text = func.coalesce(Result.headline, Result.error_message, Result.note, "It failed.")
    firsts = select(Result.id, text).where(in_ids(Result.id, (ids[0] for ids in groups.values())))
    texts = dict(session.execute(firsts).all())
    return [
        _Entry([by_id[each] for each in ids], _reason(cause, texts[ids[0]], by_id[ids[0]].message))
        for cause, ids in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def _reason(cause: str | None, text: str, how_worse: str | None) -> str:
    # Python names the exception last.
    gist = text.strip().rpartition("\n")[2] if text.startswith("Traceback") else text
    reason = gist if cause in (None, UNKNOWN_CAUSE) else f"{cause}: {gist}"
    return f"Far worse: {how_worse}. {reason}" if how_worse else reason


def _drifts(changes: Sequence[Change]) -> list[_Entry]:
    """An entry for each case, the largest rise first."""
    rises = sorted(((x.drift, x) for x in changes if x.drift), key=lambda pair: -pair[0].factor)
    return [
        _Entry([x], f"{rise.statistic} rose from {rise.before:.3g} to {rise.after:.3g}") for rise, x in rises
    ]


def _fixes(changes: Sequence[Change]) -> list[_Entry]:
    """A pass under other checks, or on other inputs, may be no fix, so those are kept apart."""
    groups = defaultdict(list)
    for change in changes:
        groups[describe_conditions(change.changed)].append(change)
    return [_Entry(own, f"Passed{conditions}.") for conditions, own in sorted(groups.items())]


def _section(heading: str, entries: Sequence[_Entry], most: int, base_url: str) -> str:
    lines = [f"{heading}: {sum(len(entry.changes) for entry in entries):,}"]
    for changes, reason in entries[:most]:
        names = ", ".join(
            f"{as_text(change.name, _NAME_LENGTH)} on {as_text(change.device, 40)}"
            for change in changes[:_NAMES_PER_ENTRY]
        )
        more = f" and {len(changes) - _NAMES_PER_ENTRY:,} more" if changes[_NAMES_PER_ENTRY:] else ""
        shown = changes[0].after or changes[0].before
        assert shown is not None
        link = f"{base_url}/results/{shown.id}"
        lines += [f"- {names}{more}", f"  {as_text(reason, _REASON_LENGTH)}", f"  {link}"]
    if most and (left_out := sum(len(entry.changes) for entry in entries[most:])):
        lines.append(f"- and {left_out:,} more")
    return "\n".join(lines)
