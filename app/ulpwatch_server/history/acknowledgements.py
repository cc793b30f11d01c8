"""Known failures and accepted drifts: recording them, and finding which results each one covers.

An engineer marks one result. The mark also covers the same failure or drift at other commits, until the case
is fixed or gets far worse.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, SQLColumnExpression, and_, case, func, select, union_all
from sqlalchemy.orm import Session, aliased

from ulpwatch.errors import InputError
from ulpwatch_server.commits.commit_index import lock_project
from ulpwatch_server.commits.lineage import Ancestry, has_result
from ulpwatch_server.db.engine import MAX_ID, in_ids, now
from ulpwatch_server.db.lookups import NotFoundError, get_run
from ulpwatch_server.db.tables import WAS_EDITED, Acknowledgement, Commit, Project, Result, Run
from ulpwatch_server.history.samples import (
    Sample,
    ever_passed,
    fetch_samples,
    passes,
    read_samples,
    select_samples,
)
from ulpwatch_server.history.transitions import worsened
from ulpwatch_server.web.dependencies import Paging

# Errors this close are the same rise or failure, seen before and after a merge. A further doubling is not.
_SAME_LEVEL = 1.5
# A position after that of any commit.
_NEWEST = MAX_ID - 1
# The marked result, its run and its commit.
_MARKED, _MARKED_RUN, _MARKED_COMMIT = aliased(Result), aliased(Run), aliased(Commit)
_SAME_SERIES = Result.series_id == Acknowledgement.series_id
_STANDING = and_(WAS_EDITED, ~Acknowledgement.posted_with_result)
# Each half has its own index. That by series would read an expected failure's mark from every run.
_CANDIDATES = union_all(
    select(Acknowledgement.id).where(_STANDING, in_ids(Acknowledgement.series_id + 0, "series")),
    select(Acknowledgement.id).where(in_ids(Acknowledgement.result_id, "results")),
)
_IN_FORCE = (
    select(Acknowledgement)
    .where(Acknowledgement.id.in_(_CANDIDATES), Acknowledgement.withdrawn_at.is_(None))
    .order_by(Acknowledgement.id.desc())
)
_SAMPLES = select_samples(in_ids(Result.id, "ids"))
_RUNS = select(Run).where(in_ids(Run.id, "ids"))


def acknowledge(session: Session, result_id: int, kind: str, **record: str | None) -> Acknowledgement:
    """`record` has the note, link, author and token.

    Repeating the same one, as a retry does, adds nothing.
    """
    sample = next(iter(read_samples(session, Result.id == result_id)), None)
    if sample is None:
        raise NotFoundError(f"There is no result {result_id}.")
    state = (
        "an infrastructure error" if sample.detailed_status == "infrastructure" else f"status {sample.status}"
    )
    if kind == "known_failure" and not sample.broken:
        raise InputError(f"result {result_id} has {state}, so it is no failure of the kernel", "kind")
    if kind == "accepted_drift" and sample.status != "passed":
        raise InputError(f"result {result_id} has {state}, and only one that passed can drift", "kind")
    project = get_run(session, sample.run_id).project
    lock_project(session, project)
    columns = {"series_id": sample.series_id, "result_id": result_id, "kind": kind, **record}
    if same := session.scalar(select(Acknowledgement).filter_by(withdrawn_at=None, **columns)):
        return same
    created = Acknowledgement(project_id=project.id, **columns)
    session.add(created)
    session.flush()
    session.refresh(created)
    return created


def withdraw(session: Session, acknowledgement_id: int) -> Acknowledgement:
    found = session.get(Acknowledgement, acknowledgement_id)
    if found is None:
        raise NotFoundError(f"There is no acknowledgement {acknowledgement_id}.")
    found.withdrawn_at = found.withdrawn_at or now()
    return found


def list_acknowledgements(session: Session, project: Project, paging: Paging) -> Sequence[Acknowledgement]:
    """Newest first. Withdrawn ones are included, and those that were posted with their result are not."""
    query = select(Acknowledgement).where(Acknowledgement.project_id == project.id, _STANDING)
    if paging.cursor is not None:
        query = query.where(Acknowledgement.id < paging.cursor)
    return session.scalars(query.order_by(Acknowledgement.id.desc()).limit(paging.limit + 1)).all()


class _RunPosition(NamedTuple):
    """Where a result's run lies relative to the default branch."""

    run: Run
    on_trunk: bool
    # The position of its commit or of its merge base. Without ancestry it counts as newer than all.
    fork: int
    # The commits off the trunk that it builds on.
    contains: set[int]

    def follows(self, other: Run) -> bool:
        """Whether this run continues the other's work.

        A rebase keeps the branch, a merge queue the pull request.
        """
        if other.commit_id in self.contains or not (other.branch or other.pull_request):
            return True
        if self.run.pull_request and other.pull_request:
            return self.run.pull_request == other.pull_request
        return self.run.branch == other.branch


class _TrunkRange(NamedTuple):
    """The positions of the trunk at which a known failure holds, from `start` to before `fixed_at`."""

    start: int
    fixed_at: int
    # For one that was marked on a branch, the first result with which that branch passed again.
    branch_fix_id: int


class _Scope(NamedTuple):
    """An acknowledgement, with all that decides which results it covers."""

    record: Acknowledgement
    marked: Sample
    place: _RunPosition
    trunk_range: _TrunkRange | None

    def covers(self, sample: Sample, place: _RunPosition) -> bool:
        marked, trunk_range = self.marked, self.trunk_range
        if self.record.posted_with_result:
            return sample.id == marked.id
        if sample.broken != marked.broken or (sample.broken and not marked.broke_like(sample)):
            return False
        if sample.id == marked.id or (marked.commit_id and sample.commit_id == marked.commit_id):
            return True
        levels = (sample.max_abs or 0, marked.max_abs or 0), (sample.rmse or 0, marked.rmse or 0)
        same_level = all(max(pair) <= _SAME_LEVEL * min(pair) for pair in levels)
        if trunk_range is None:
            return same_level and not (self.place.on_trunk and place.on_trunk)
        if self.place.on_trunk:
            return trunk_range.start <= place.fork < trunk_range.fixed_at
        # One branch's failure must not excuse whatever another does to the same case.
        follows = place.follows(self.place.run) and sample.id < trunk_range.branch_fix_id
        is_current = marked.id < sample.id and place.fork < trunk_range.fixed_at
        return same_level and is_current and (follows or trunk_range.start <= place.fork)


def acknowledgements_for(
    session: Session, samples: Collection[Sample], past_the_fix: Container[int] = ()
) -> dict[int, Acknowledgement]:
    """Returns the newest acknowledgement in force for each of these failures and drifts, by result id.

    The series in `past_the_fix` may have the default branch's fix, whatever their merge base is.
    """
    given = {"series": sorted({x.series_id for x in samples}), "results": sorted(x.id for x in samples)}
    if not (records := session.scalars(_IN_FORCE, given).all()):
        return {}
    marked = {x.id: x for x in fetch_samples(session, _SAMPLES, ids=[each.result_id for each in records])}
    marked_series = {record.series_id for record in records}
    samples = [sample for sample in samples if sample.series_id in marked_series]
    places = _run_positions(session, {sample.run_id for sample in (*samples, *marked.values())})
    known = {x.id: places[marked[x.result_id].run_id] for x in records if x.kind == "known_failure"}
    ranges, scopes = _trunk_ranges(session, known), defaultdict(list)
    for record in records:
        own = marked[record.result_id]
        scopes[record.series_id].append(_Scope(record, own, places[own.run_id], ranges.get(record.id)))
    matches = []
    for sample in samples:
        place = places[sample.run_id]
        place = place._replace(fork=_NEWEST) if sample.series_id in past_the_fix else place
        matches += [(scope, sample) for scope in scopes[sample.series_id] if scope.covers(sample, place)]
    worse = worsened(session, [(scope.marked, sample) for scope, sample in matches if sample.broken])
    return {x.id: scope.record for scope, x in reversed(matches) if (scope.marked.id, x.id) not in worse}


def _run_positions(session: Session, run_ids: Iterable[int]) -> dict[int, _RunPosition]:
    runs = session.scalars(_RUNS, {"ids": sorted(run_ids)}).all()
    tips = {
        run.id: [commit_id for commit_id in (run.commit_id, run.builds_on_id) if commit_id]
        for run in runs
        if not (run.commit and run.commit.on_trunk)
    }
    ancestry, places = Ancestry(session, {tip for own in tips.values() for tip in own}), {}
    for run in runs:
        if run.commit and run.commit.on_trunk:
            places[run.id] = _RunPosition(run, True, run.commit.position, set())
        else:
            fork = max((ancestry.links[tip].fork for tip in tips[run.id]), default=0)
            places[run.id] = _RunPosition(run, False, fork or _NEWEST, ancestry.contained_in(tips[run.id]))
    return places


def _trunk_ranges(session: Session, known: Mapping[int, _RunPosition]) -> dict[int, _TrunkRange]:
    """Returns each known failure's range. One from a branch reaches the trunk where that next fails alike."""
    on_trunk = sorted(key for key, place in known.items() if place.on_trunk)
    rows = session.execute(_passes_around_query(), {"ids": on_trunk}) if on_trunk else ()
    ranges = {key: _TrunkRange((good or 0) + 1, fixed_at or MAX_ID, MAX_ID) for key, good, fixed_at in rows}
    on_branch = sorted(known.keys() - on_trunk)
    return ranges | (_ranges_from_branches(session, on_branch) if on_branch else {})


@cache
def _passes_around_query() -> Select[*tuple[Any, ...]]:
    """Selects the positions of the nearest passes before and after each mark on the trunk."""
    position, own = Commit.position, _MARKED_COMMIT.position
    return _of_marks(_first_pass(position.desc(), position < own), _first_pass(position, position > own))


def _ranges_from_branches(session: Session, ids: Sequence[int]) -> dict[int, _TrunkRange]:
    def each(value: SQLColumnExpression[Any], ids: Collection[int]) -> dict[int, int]:
        rows = session.execute(_of_marks(value), {"ids": sorted(ids)}) if ids else ()
        return {key: found for key, found in rows if found}

    def given(values: Mapping[int, int], default: int) -> ColumnElement[int]:
        return case({0: default, **values}, value=Acknowledgement.id, else_=default)

    last_good = each(_first_pass(Commit.position.desc(), Commit.landed_run_id <= _MARKED.run_id), ids)
    branch_fix = (
        select(func.min(Result.id))
        .join(Result.run)
        .join(Run.commit)
        .where(_SAME_SERIES, Result.run_id > _MARKED.run_id, Result.status == "passed")
        .where(Run.branch == _MARKED_RUN.branch, Commit.position > _MARKED_COMMIT.position)
        .correlate_except(Result, Run, Commit)
    )
    branch_fixes = each(branch_fix.scalar_subquery(), ids)
    errors = func.coalesce(Result.max_abs, 0), func.coalesce(_MARKED.max_abs, 0)
    same_failure = and_(
        Result.status == _MARKED.status, *(a / _SAME_LEVEL <= b for a, b in (errors, errors[::-1]))
    )
    fails = has_result(_SAME_SERIES, same_failure, Result.id < given(branch_fixes, MAX_ID))
    arrived = each(_first(Commit.position, Commit.position > given(last_good, 0), fails), ids)
    fixed_at = each(_first_pass(Commit.position, Commit.position > given(arrived, 0)), arrived)
    return {key: _TrunkRange(*(x.get(key, MAX_ID) for x in (arrived, fixed_at, branch_fixes))) for key in ids}


def _of_marks(*values: SQLColumnExpression[Any]) -> Select[*tuple[Any, ...]]:
    """Selects these values for each of the acknowledgements `ids`."""
    query = select(Acknowledgement.id, *values).join(_MARKED, _MARKED.id == Acknowledgement.result_id)
    query = query.join(_MARKED_RUN, _MARKED_RUN.id == _MARKED.run_id)
    query = query.outerjoin(_MARKED_COMMIT, _MARKED_COMMIT.id == _MARKED_RUN.commit_id)
    return query.where(in_ids(Acknowledgement.id, "ids"))


def _first(order: SQLColumnExpression[Any], *conditions: ColumnElement[bool]) -> ColumnElement[int]:
    trunk = select(Commit.position).where(Commit.project_id == Acknowledgement.project_id, Commit.on_trunk)
    return trunk.where(*conditions).correlate_except(Commit).order_by(order).limit(1).scalar_subquery()


def _first_pass(order: SQLColumnExpression[Any], condition: ColumnElement[bool]) -> ColumnElement[int]:
    return case((ever_passed(_SAME_SERIES), _first(order, condition, passes(_SAME_SERIES))))
