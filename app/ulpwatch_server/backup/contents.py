"""A backup's list of its own files. It is written last, so a backup that has one was finished."""

import hashlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from ulpwatch.client.data_folder import TOKEN_FILE
from ulpwatch.errors import InputError
from ulpwatch_server.revisions import known_revisions
from ulpwatch_server.tensors.store import FILE_NAME

CONTENTS_FILE = "backup.json"
DATABASE_FILES = {"sqlite": "database.sqlite", "postgresql": "database.pgdump"}
_PIECE_BYTES = 2**23


class Token(BaseModel):
    sha256: str
    mode: Annotated[int, Field(ge=0, le=0o777)]


class Contents(BaseModel):
    format: Literal[1] = 1
    database: Literal["sqlite", "postgresql"]
    revision: str
    database_sha256: str
    token: Token | None
    # Each name starts with its file's SHA-256.
    tensors: list[Annotated[str, Field(pattern=f"^{FILE_NAME.pattern}$")]]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            contents = cls.model_validate_json((folder / CONTENTS_FILE).read_bytes())
        except FileNotFoundError:
            raise InputError(f"{folder} is not a finished backup: it has no {CONTENTS_FILE}") from None
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(
                f"{folder / CONTENTS_FILE} is damaged, or of a newer ulpwatch: {reason}"
            ) from None
        if contents.revision not in known_revisions():
            raise InputError(
                f"the backup was written by a newer ulpwatch: it is at migration {contents.revision}"
            )
        return contents

    def verify(self, folder: Path) -> None:
        digests = {folder / DATABASE_FILES[self.database]: self.database_sha256}
        if self.token:
            digests[folder / TOKEN_FILE] = self.token.sha256
        digests |= {tensor_path(folder, key): key[:64] for key in self.tensors}
        for path, digest in digests.items():
            if not path.is_file():
                raise InputError(f"the backup is incomplete: {path} is missing")
            if sha256_of(path) != digest:
                raise InputError(f"the backup is damaged: {path} has changed")


def tensor_path(folder: Path, key: str) -> Path:
    return folder / "tensors" / key[:2] / key


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def pieces_of(file: BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: file.read(_PIECE_BYTES), b"")
