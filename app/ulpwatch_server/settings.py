"""The service's settings, each from the variable ULPWATCH_<NAME>. docs/reference/settings.md lists them."""

import os
import re
import stat
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ulpwatch.client.data_folder import default_data_folder
from ulpwatch.errors import InputError
from ulpwatch.validation import as_input_error

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::([0-9]{1,5}))?")


def host_name(text: str) -> str | None:
    """Returns the name in a Host header, in lower case and without port, brackets or final dot, or None."""
    parts = _HOST.fullmatch(text.lower())
    return (parts[1] or parts[2].removesuffix(".")) if parts and int(parts[3] or 0) < 2**16 else None


def _host_names(listed: str | tuple[str, ...]) -> tuple[str, ...]:
    """Parses ULPWATCH_ALLOWED_HOSTS."""
    names = []
    for text in listed.replace(",", " ").split() if isinstance(listed, str) else listed:
        name = host_name(re.sub(r"(?i)^https?://|/$", "", text)) or host_name(f"[{text}]")
        if not name:
            raise InputError(f"{text!r} is not a host's name or address; list each, with commas between")
        names.append(name)
    return tuple(names)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ULPWATCH_", env_ignore_empty=True)

    data: Path = Field(default_factory=default_data_folder)
    database_url: str | None = None
    broker_url: str | None = None
    storage_url: str | None = None
    admin_token: SecretStr | None = None
    require_sign_in: bool = False
    allowed_hosts: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_host_names)] = ()
    lease_s: Annotated[float, Field(gt=0, le=86_400)] = 30
    worker_wait_s: Annotated[float, Field(gt=0, le=10**8)] = 600
    shutdown_s: Annotated[float, Field(ge=0, le=86_400)] = 20
    log_format: Literal["text", "json"] = "text"
    health_file: Path | None = None
    keep_tensor_bytes: NonNegativeInt = 2**30
    retention_bytes: ByteSize | None = None
    retention_grace_s: Annotated[float, Field(ge=600, le=10**8)] = 3600
    max_upload_bytes: PositiveInt = 2**32
    max_run_bytes: PositiveInt = 2**25
    requests_per_minute: Annotated[int, Field(gt=0, le=10**12)] = 60_000
    case_memory_bytes: Annotated[ByteSize, Field(ge=2**28, le=2**60)] | None = None
    sandbox_folders: str = ""
    sandbox_variables: str = ""
    sandbox_memory_bytes: Annotated[ByteSize, Field(ge=2**25, le=2**60)] | None = None
    sandbox_processes: Annotated[int, Field(ge=8, le=2**22)] = 2048
    sandbox_disk_bytes: Annotated[ByteSize, Field(ge=2**16, le=2**60)] = ByteSize(2**34)
    sandbox_output_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(2**28)

    @field_validator("admin_token")
    @classmethod
    def _without_line_end(cls, token: SecretStr | None) -> SecretStr | None:
        """A token that was read from a file often ends in a newline, which no header can carry."""
        text = token.get_secret_value().strip() if token else ""
        return SecretStr(text) if text else None

    @classmethod
    def load(cls, data: Path | None = None) -> Self:
        """Reads the environment. `data` overrides ULPWATCH_DATA."""
        try:
            settings = cls()
        except ValidationError as error:
            complaint = as_input_error(error.errors()[0])
            raise InputError(complaint.message, f"ULPWATCH_{complaint.field.upper()}") from None
        return settings.model_copy(update={"data": (data or settings.data).absolute()})


def make_private_folder(folder: Path) -> None:
    """Creates a folder for its owner alone.

    An existing one keeps its mode if it is in use. An empty one is closed to all but its owner and group.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if found.st_uid == os.geteuid() and not any(folder.iterdir()):
        folder.chmod(stat.S_IMODE(found.st_mode) & ~stat.S_IRWXO)
