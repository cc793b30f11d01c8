from collections.abc import Mapping
from functools import cache

from sqlalchemy.orm import Session

from app.database import insert_missing
from app.tensors.models import StoredTensor
from ulpwatch.cases.operands import Describe
from ulpwatch.tensors.layout import TensorType


def describer(session: Session, project_id: int | None) -> Describe:
    """Sees one project's tensors only. A project that does not exist yet has none."""

    @cache
    def describe(tensor_id: str) -> TensorType | None:
        stored = None if project_id is None else session.get(StoredTensor, (project_id, tensor_id))
        return stored.type if stored else None

    return describe


def record_tensors(session: Session, project_id: int, types: Mapping[str, TensorType]) -> None:
    """The tensors must be in the store already."""
    rows = [
        {
            "project_id": project_id,
            "id": key,
            "dtype": t.dtype.name,
            "shape": list(t.shape),
            "size_bytes": t.nbytes,
        }
        for key, t in sorted(types.items())
    ]
    insert_missing(session, StoredTensor, rows)
