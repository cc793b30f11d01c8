"""The database, the tensor store and the broker, as one process reaches them."""

from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import quote

import sqlalchemy as sa

from ulpwatch_server.broker import Broker
from ulpwatch_server.database import Database
from ulpwatch_server.drivers import require_drivers
from ulpwatch_server.history.placing import place_old_commits
from ulpwatch_server.settings import Settings, make_private_folder
from ulpwatch_server.tensors.ownership import Ownership
from ulpwatch_server.tensors.store import TensorStore
from ulpwatch_server.tensors.uses import note_use


class Service:
    def __init__(self, settings: Settings) -> None:
        require_drivers(settings)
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
        return TensorStore(url, lambda: self.ownership.before_write(), partial(note_use, self.database))

    @cached_property
    def ownership(self) -> Ownership:
        return Ownership(self.database, self.store)

    def prepare(self) -> None:
        """Done once, before other processes start."""
        self.make_data_folder()
        self.database.migrate()
        with self.database.writing() as session:
            place_old_commits(session)
        self.broker.prepare()

    def make_data_folder(self) -> None:
        make_private_folder(self.settings.data)
        if not self.settings.database_url:
            # The folder may be open to others, and SQLite would let them all read a file that it creates.
            with suppress(FileExistsError):
                Path(str(self.database.engine.url.database)).touch(0o660, exist_ok=False)
