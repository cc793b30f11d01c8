from datetime import datetime

from sqlalchemy import JSON, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from app.database import Base, now
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.layout import TensorType


class StoredTensor(Base):
    """A project's claim on a file in the store. Projects that hold the same tensor share the file."""

    __tablename__ = "tensors"

    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"), primary_key=True)
    id: Mapped[str] = mapped_column(primary_key=True)
    dtype: Mapped[str]
    shape: Mapped[list[int]] = mapped_column(JSON)
    size_bytes: Mapped[int]
    created_at: Mapped[datetime] = mapped_column(default=now)

    @property
    def type(self) -> TensorType:
        return TensorType(DTYPES[self.dtype], tuple(self.shape))
