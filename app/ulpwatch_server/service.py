"""`Service`: the database, the tensor store and the broker, as one process reaches them."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import sqlalchemy as sa

from ulpwatch.errors import InputError
from ulpwatch_server.broker import Broker
from ulpwatch_server.commits.commit_index import index_migrated_commits
from ulpwatch_server.db.engine import Database
from ulpwatch_server.settings import Settings, make_private_folder
from ulpwatch_server.storage.catalog import record_use
from ulpwatch_server.storage.ownership import Ownership
from ulpwatch_server.storage.store import TensorStore

# An upload folder's name. It must be distinctive: retention deletes these, and the data folder may hold a
# person's own files.
_UPLOAD_PREFIX, _UPLOAD_SUFFIX = "upload-", ".ulpwatch-partial"
# For each URL scheme: the package to install, and the modules of which any one will do.
_DRIVERS = {
    "postgresql": ("'psycopg[binary]'", "psycopg", "psycopg2"),
    "postgresql+psycopg": ("'psycopg[binary]'", "psycopg"),
    "redis": ("redis", "redis"),
    "rediss": ("redis", "redis"),
    "s3": ("s3fs", "s3fs"),
}


class Service:
    def __init__(self, settings: Settings) -> None:
        _require_drivers(settings)
        data = settings.data
        self.settings = settings
        # Whether this process has started a worker that has no sandbox.
        self.runs_unsandboxed = False
        self.database = Database(
            settings.database_url or sa.URL.create("sqlite", database=str(data / "ulpwatch.db"))
        )
        # A file of its own, so that polling never holds the lock that results need.
        self.broker = Broker(settings.broker_url or f"sqla+sqlite:///{quote(str(data / 'broker.db'))}")

    @cached_property
    def store(self) -> TensorStore:
        """Made on first use, since s3fs starts a thread and refuses to work after Celery's fork."""
        url = self.settings.storage_url or str(self.settings.data / "tensors")
        return TensorStore(url, lambda: self.ownership.before_write(), partial(record_use, self.database))

    @cached_property
    def ownership(self) -> Ownership:
        return Ownership(self.database, self.store)

    def prepare(self) -> None:
        """Creates and migrates everything. Call it once, before other processes start."""
        self.make_data_folder()
        self.database.migrate()
        with self.database.writing() as session:
            index_migrated_commits(session)
        self.broker.prepare()

    def make_data_folder(self) -> None:
        make_private_folder(self.settings.data)
        if not self.settings.database_url:
            # The folder may be open to others, and SQLite would let them all read a file that it creates.
            with suppress(FileExistsError):
                Path(str(self.database.engine.url.database)).touch(0o660, exist_ok=False)


def upload_folder(service: Service) -> TemporaryDirectory[str]:
    """Returns a temporary folder for the files of one request."""
    return TemporaryDirectory(_UPLOAD_SUFFIX, _UPLOAD_PREFIX, service.settings.data)


def upload_folders(service: Service) -> Iterable[Path]:
    """Returns the upload folders that are in use, or that a killed process left."""
    return service.settings.data.glob(f"{_UPLOAD_PREFIX}*{_UPLOAD_SUFFIX}")


def _require_drivers(settings: Settings) -> None:
    """Raises InputError, naming the package to install, if a URL in the settings lacks its driver."""
    for setting in ("database_url", "broker_url", "storage_url"):
        scheme = (getattr(settings, setting) or "").partition("://")[0]
        package, *modules = _DRIVERS.get(scheme, ("",))
        if package and not any(map(find_spec, modules)):
            advice = f"{modules[0]} is not installed: pip install {package}"
            raise InputError(advice, f"ULPWATCH_{setting.upper()}")
