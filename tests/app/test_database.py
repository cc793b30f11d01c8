from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from app.projects.models import Project
from app.results.models import Result
from ulpwatch import InputError


def test_the_migrations_build_the_schema_of_the_models(service):
    with service.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Result.metadata) == []


def test_a_newer_database_is_refused(service):
    with service.database.writing() as session:
        session.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer ulpwatch"):
        service.prepare()


def test_concurrent_writers_lose_no_update(service):
    def increment(_):
        with service.database.writing() as session:
            project = session.scalars(sa.select(Project)).one()
            project.name = str(int(project.name) + 1)

    with service.database.writing() as session:
        session.add(Project(name="0"))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment, range(60)))
    with service.database.reading() as session:
        assert session.scalar(sa.select(Project.name)) == "60"
