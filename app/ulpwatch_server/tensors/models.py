from datetime import datetime

from sqlalchemy import JSON, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.layout import TensorType
from ulpwatch_server.database import Base, now


class StoredTensor(Base):
    """A project's claim on a file in the store. Projects that hold the same tensor share the file."""

    __tablename__ = "tensors"

    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"), primary_key=True)
    id: Mapped[str] = mapped_column(primary_key=True, index=True)
    dtype: Mapped[str]
    shape: Mapped[list[int]] = mapped_column(JSON)
    size_bytes: Mapped[int]
    created_at: Mapped[datetime] = mapped_column(default=now)
    # Set before retention deletes the file. The row stays, to describe the tensor and say where it went.
    dropped_at: Mapped[datetime | None]

    @property
    def type(self) -> TensorType:
        return TensorType(DTYPES[self.dtype], tuple(self.shape))


class TensorUse(Base):
    """When a file was last stored, asked after or named by a run. No project need have claimed it yet."""

    __tablename__ = "tensor_uses"

    id: Mapped[str] = mapped_column(primary_key=True)
    used_at: Mapped[datetime] = mapped_column(index=True)


class StoreStamp(Base):
    """A random name that this database has left in its store. See app/tensors/ownership.py."""

    __tablename__ = "store_stamps"

    id: Mapped[int] = mapped_column(primary_key=True)
    stamp: Mapped[str]
