"""Walks the commit graph through all parents, from some commits back to the default branch."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session, aliased

from ulpwatch_server.database import among
from ulpwatch_server.history.order import ancestors
from ulpwatch_server.projects.models import Commit, CommitParent

# They are slow to make.
_ALIASES = aliased(Commit), aliased(CommitParent)


@dataclass
class Link:
    """A commit's place in the graph."""

    id: int
    position: int
    on_trunk: bool
    landed_run_id: int | None
    parents_known: bool
    # In git's order. They are left out on the trunk, where the walk ends.
    parents: list[int] = field(default_factory=list)
    # The position of the newest commit of the trunk that it contains, or 0 if none is known.
    fork: int = 0


class Ancestry:
    def __init__(self, session: Session, commit_ids: Collection[int]) -> None:
        # By id, parents first.
        self.links = _read_links(session, commit_ids) if commit_ids else {}
        self._parents = {link.id: link.parents for link in self.links.values()}

    @property
    def side(self) -> list[Link]:
        """Those off the trunk."""
        return [link for link in self.links.values() if not link.on_trunk]

    def contained_in(self, commit_ids: Iterable[int]) -> set[int]:
        """With those commits themselves."""
        return ancestors(self._parents, commit_ids)

    def containing(self, commit_id: int) -> set[int]:
        """Its descendants."""
        found = {commit_id}
        for link in self.side:
            if found.intersection(link.parents):
                found.add(link.id)
        return found - {commit_id}

    def merge_bases(self, run_id: int) -> list[Link]:
        """With the default branch. A branch that it merged only after that run is no part of it.

        After a criss-cross merge there are several, and the first has the most of the trunk.
        """
        if not (on_trunk := [link for link in self.links.values() if link.on_trunk]):
            return []
        fork = on_trunk[-1]
        merged = [link for link in self.side if (link.landed_run_id or run_id) < run_id]
        superseded = self.contained_in(parent for link in merged for parent in link.parents)
        outside_fork = (
            link
            for link in merged
            if link.fork == fork.position or (link.landed_run_id or 0) > (fork.landed_run_id or 0)
        )
        bases = (link for link in (fork, *outside_fork) if link.id not in superseded)
        return sorted(bases, key=lambda link: (link.fork, link.position), reverse=True)


def _read_links(session: Session, commit_ids: Collection[int]) -> dict[int, Link]:
    walk = select(Commit.id, Commit.on_trunk).where(among(Commit.id, commit_ids)).cte(recursive=True)
    parent, edge = _ALIASES
    step = select(parent.id, parent.on_trunk).where(
        edge.commit_id == walk.c.id, parent.id == edge.parent_id, ~walk.c.on_trunk
    )
    columns = Commit.id, Commit.position, Commit.on_trunk, Commit.landed_run_id, Commit.parents_known
    query = (
        select(CommitParent.parent_id, *columns)
        .select_from(Commit)
        .outerjoin(CommitParent, (CommitParent.commit_id == Commit.id) & ~Commit.on_trunk)
        # UNION drops a row that it has met, which ends a cycle.
        .where(Commit.id.in_(select(walk.union(step).c.id)))
        .order_by(Commit.position, CommitParent.number)
    )
    links: dict[int, Link] = {}
    for parent_id, commit_id, position, on_trunk, landed_run_id, parents_known in session.execute(query):
        new = Link(commit_id, position, on_trunk, landed_run_id, parents_known, fork=position * on_trunk)
        link = links.setdefault(commit_id, new)
        # A parent that comes later is where a cycle was cut.
        if parent_id in links and parent_id != commit_id:
            link.parents.append(parent_id)
            link.fork = max(link.fork, links[parent_id].fork)
    return links
