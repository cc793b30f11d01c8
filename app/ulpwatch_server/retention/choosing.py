"""Which files should go. This changes nothing, and what it finds may be stale by the time it is used."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import select

from ulpwatch_server.retention.worth import Appraisal, Worth
from ulpwatch_server.service import Service
from ulpwatch_server.tensors.models import StoredTensor, TensorUse
from ulpwatch_server.tensors.queries import batches

_NEVER = datetime.min.replace(tzinfo=UTC)


class File(NamedTuple):
    id: str
    size: int
    used_at: datetime
    worth: Worth


@dataclass(frozen=True)
class Choice:
    stored_bytes: int
    files: list[File]


def choose(service: Service, budget: int | None, fresh_from: datetime) -> Choice:
    """Unclaimed files, and then the least worth and longest unused until the rest fits.

    A file that may not go yet counts as if it had: nothing of more worth is dropped in its place.
    """
    files = list(_inventory(service))
    stored = sum(file.size for file in files)
    due, needed = [file for file in files if file.worth == Worth.UNCLAIMED], set()
    excess = 0 if budget is None else stored - sum(file.size for file in due) - budget
    if excess > 0:
        appraisal = Appraisal(service)
        needed = appraisal.needed
        files = [
            file._replace(worth=appraisal.worth(file.id)) for file in files if file.worth != Worth.UNCLAIMED
        ]
        for file in sorted(files, key=lambda file: (file.worth, file.id in needed, file.used_at)):
            due.append(file)
            if (excess := excess - file.size) <= 0:
                break
    idle = (file for file in due if file.used_at < fresh_from and file.id not in needed)
    chosen = [file for file in idle if service.store.written_before(file.id, fresh_from)]
    return Choice(stored, chosen)


def _inventory(service: Service) -> Iterator[File]:
    """Each claimed file is worth a pass's, until it is appraised."""
    claims = select(StoredTensor.id, StoredTensor.created_at).where(StoredTensor.dropped_at.is_(None))
    uses = select(TensorUse.id, TensorUse.used_at)
    for sizes in map(dict, batches(service.store.listing())):
        with service.database.reading() as session:
            latest_last = claims.where(StoredTensor.id.in_(sizes)).order_by(StoredTensor.created_at)
            claimed = {row.id: row.created_at for row in session.execute(latest_last)}
            used = {row.id: row.used_at for row in session.execute(uses.where(TensorUse.id.in_(sizes)))}
        for key, size in sizes.items():
            worth = Worth.PASS if key in claimed else Worth.UNCLAIMED
            yield File(key, size, used.get(key) or claimed.get(key, _NEVER), worth)
