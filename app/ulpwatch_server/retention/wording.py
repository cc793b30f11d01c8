"""What `ulpwatch prune` prints."""

from collections.abc import Iterator

from pydantic import ByteSize

from ulpwatch_server.retention.choosing import Choice
from ulpwatch_server.retention.worth import Worth

_KINDS = {
    Worth.UNCLAIMED: "files that nothing names",
    Worth.PASS: "tensors of passes, and unused uploads",
    Worth.FAILURE: "tensors of failures",
    Worth.PASS_HEATMAP: "heatmaps of passes",
    Worth.FAILURE_HEATMAP: "heatmaps of failures",
}


def describe(pruned: Choice, leftovers: int, budget: int | None, dry_run: bool) -> Iterator[str]:
    freed = sum(file.size for file in pruned.files)
    left = pruned.stored_bytes - freed
    verb = "Would drop" if dry_run else "Dropped"
    yield f"{verb} {_size(freed)} of {_size(pruned.stored_bytes)}, leaving {_size(left)}."
    for worth, kind in _KINDS.items():
        if sizes := [file.size for file in pruned.files if file.worth == worth]:
            yield f"  {kind}: {len(sizes)} ({_size(sum(sizes))})"
    if leftovers:
        yield f"  leftovers of killed processes: {leftovers}"
    if budget is None:
        yield "There is no budget, so every tensor is kept. Set one, as in ULPWATCH_RETENTION_BYTES=50GiB."
    elif left > budget:
        yield (
            f"That is over the budget of {_size(budget)}: the next to go are needed by unfinished cases, "
            "or were used within ULPWATCH_RETENTION_GRACE_S."
        )


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")
