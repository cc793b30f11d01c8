"""Commit order, and which commits make up the default branch. docs/explanation/history.md has the rules."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ulpwatch.client.git import COMMON_DEFAULT_BRANCHES

_NEVER = float("inf")

Parents = Mapping[str, Sequence[str]]
Key = TypeVar("Key")


class Node(NamedTuple):
    """What runs have said of a commit. Times are in seconds."""

    # The first parent comes first.
    parents: Sequence[str]
    committed_at: float | None
    # The time of its first run. None if it was only named as an ancestor.
    arrived_at: float | None


class Arrangement(NamedTuple):
    # All commits, oldest first.
    order: list[str]
    # The path that the default branch took. It leaves out the commits of merged branches.
    trunk: set[str]
    # For each commit that the default branch contains, the first of that branch's runs to contain it.
    landed: dict[str, int]


def guess_default(branches: Sequence[str | None]) -> str | None:
    """Guesses the default branch from each tested commit's branch, oldest first.

    None stands for no branch.
    """
    counts = Counter(branches)
    usual = next((name for name in COMMON_DEFAULT_BRANCHES if name in counts), None)
    return usual or max(counts, key=counts.__getitem__, default=None)


def arrange(nodes: Mapping[str, Node], pushed: Mapping[str, int]) -> Arrangement:
    """Orders the commits. `pushed` has those tested on the default branch, each with its first run there."""
    parents = {sha: [each for each in node.parents if each in nodes] for sha, node in nodes.items()}
    walk = parents_first(parents, lambda sha: (_own_time(nodes[sha]), sha))
    times = _times(nodes, parents, walk)
    arrivals = {sha: node.arrived_at or 0 for sha, node in nodes.items()}
    previous = _previous_commits(parents, walk, pushed, times)
    superseded = ancestors(parents, (parent for sha in pushed for parent in parents[sha]))
    newest_first = sorted(
        pushed, key=lambda sha: (sha not in superseded, times[sha], arrivals[sha], sha), reverse=True
    )
    chains = _surviving_chains(newest_first, previous)
    # A shallow chain may be reached through a merged branch, and still be newer than one that is not.
    chains.sort(key=lambda chain: times[chain[0]], reverse=True)
    ranks: dict[str, int] = {}
    ceiling = _NEVER
    # Nothing fits between a commit and its parent, so an older chain goes wholly before a newer one.
    for rank, chain in enumerate(chains, start=1):
        for sha in chain:
            times[sha], ranks[sha] = min(times[sha], ceiling), -rank
        ceiling = times[chain[-1]]
    order = parents_first(parents, lambda sha: (times[sha], ranks.get(sha, 0), arrivals[sha], sha))
    landed: dict[str, int] = {}
    for sha in sorted(ranks.keys() & pushed, key=pushed.__getitem__):
        landed |= dict.fromkeys(ancestors(parents, [sha], known=landed), pushed[sha])
    return Arrangement(order, set(ranks), landed)


def ancestors(
    parents: Mapping[Key, Sequence[Key]], starts: Iterable[Key], known: Collection[Key] = ()
) -> set[Key]:
    """Returns `starts` and all their ancestors. The walk stops before `known` commits."""
    found: set[Key] = set()
    pending = list(starts)
    while pending:
        if (sha := pending.pop()) not in found and sha not in known:
            found.add(sha)
            pending += parents.get(sha, ())
    return found


def parents_first(parents: dict[str, list[str]], key: Callable[[str], Any]) -> list[str]:
    """Sorts by `key` as far as ancestry allows.

    Runs can contradict each other. The commit of a cycle with the least key loses that link in `parents`.
    """
    waiting = {sha: set(own) for sha, own in parents.items()}
    children = defaultdict(list)
    for sha, own in waiting.items():
        for parent in own:
            children[parent].append(sha)
    ready = sorted((key(sha), sha) for sha, own in waiting.items() if not own)
    order = []
    while waiting:
        if ready:
            parent = heapq.heappop(ready)[1]
            order.append(parent)
            del waiting[parent]
            released = [child for child in children[parent] if parent in waiting.get(child, ())]
        else:
            cycle = _find_cycle(waiting)
            oldest = min(cycle, key=key)
            parent, released = cycle[oldest], [oldest]
            parents[oldest] = [each for each in parents[oldest] if each != parent]
        for child in released:
            waiting[child].remove(parent)
            if not waiting[child]:
                heapq.heappush(ready, (key(child), child))
    return order


def _find_cycle(waiting: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Returns each commit of one cycle, with its parent there.

    Every commit in `waiting` has a parent in it.
    """
    path: dict[str, str] = {}
    sha = min(waiting)
    while sha not in path:
        path[sha] = min(waiting[sha])
        sha = path[sha]
    return dict(list(path.items())[list(path).index(sha) :])


def _own_time(node: Node) -> float:
    return next(time for time in (node.committed_at, node.arrived_at, _NEVER) if time is not None)


def _times(nodes: Mapping[str, Node], parents: Parents, walk: list[str]) -> dict[str, float]:
    """Returns each commit's time, moved as far as it takes to agree with ancestry."""
    times = {sha: _own_time(node) for sha, node in nodes.items()}
    for sha in reversed(walk):
        for parent in parents[sha]:
            if nodes[parent].committed_at is None:
                times[parent] = min(times[parent], times[sha])
    for sha in walk:
        for parent in parents[sha]:
            times[sha] = max(times[sha], times[parent])
    return times


def _previous_commits(
    parents: Parents, walk: list[str], pushed: Collection[str], times: Mapping[str, float]
) -> dict[str, str | None]:
    """The parent from which the default branch would have come to each commit.

    That is the first, unless a branch merged the default branch, which was then fast-forwarded to it.
    """
    previous: dict[str, str | None] = {}
    # How far along the default branch each commit is: the time and number of the last push that it has.
    progress: dict[str | None, tuple[float, int]] = defaultdict(lambda: (-_NEVER, 0))
    for sha in walk:
        chosen = next(iter(parents[sha]), None)
        for other in parents[sha][1:]:
            # In a shallow clone the first parent may be cut off, while a merged branch reaches an old push.
            if progress[other] > progress[chosen] and (progress[chosen][1] or other in pushed):
                chosen = other
        previous[sha] = chosen
        progress[sha] = (times[sha], progress[chosen][1] + 1) if sha in pushed else progress[chosen]
    return previous


def _surviving_chains(pushed: Sequence[str], previous: Mapping[str, str | None]) -> list[list[str]]:
    """Returns each tip with the commits before it, newest first.

    A chain that meets a newer one is left out.
    """
    covered: set[str] = set()
    for start in pushed:
        parent = previous[start]
        while parent is not None and parent not in covered:
            covered.add(parent)
            parent = previous[parent]
    chains = []
    seen: set[str] = set()
    for tip in (sha for sha in pushed if sha not in covered):
        chain: list[str] = []
        sha: str | None = tip
        while sha is not None and sha not in seen:
            chain.append(sha)
            sha = previous[sha]
        seen.update(chain)
        if sha is None:
            chains.append(chain)
    return chains
