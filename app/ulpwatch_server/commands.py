"""`ulpwatch token`, `backup`, `restore` and `prune`. They work on the data, and need no running server.

The CLI loads this module through entry points even for `--help`, so heavy imports are inside the functions.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ulpwatch.errors import InputError, unknown
from ulpwatch_server.auth.scopes import Scope

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from ulpwatch_server.db.tables import Project, Token
    from ulpwatch_server.service import Service

_MAX_FILES_NAMED = 20

ServerData = Annotated[
    Path | None, typer.Option(help="The server's data folder.", show_default="~/.local/share/ulpwatch")
]
ProjectFilter = Annotated[str | None, typer.Option(help="Only among this project's tokens.")]
ProjectArgument = Annotated[str, typer.Argument(help="The project.")]
ServiceData = Annotated[
    Path | None, typer.Option(help="The service's data folder.", show_default="~/.local/share/ulpwatch")
]

token = typer.Typer(help="Manage tokens, and who may read a project.", no_args_is_help=True)


@token.command()
def create(
    scope: Annotated[Scope, typer.Option(case_sensitive=False, help="Each includes those before it.")],
    project: Annotated[str | None, typer.Option(help="The token's project. A new one is created.")] = None,
    all_projects: Annotated[bool, typer.Option("--all-projects", help="In place of --project.")] = False,
    name: Annotated[
        str | None, typer.Option(help="Who or what holds it.", show_default="its scope and id")
    ] = None,
    data: ServerData = None,
) -> None:
    """Make a token, and print its secret, which cannot be shown again."""
    from ulpwatch.cases.schema import RunLabels
    from ulpwatch_server.auth.tokens import create_token
    from ulpwatch_server.db.lookups import ensure_project

    if all_projects == (project is not None):
        raise InputError("give either --project or --all-projects")
    if project is not None:
        RunLabels.parse({"project": project})
    with _writing(data, may_be_new=True) as session:
        created, secret = create_token(
            session, ensure_project(session, project) if project else None, scope, name
        )
        where = session.get_bind().engine.url
    print(f"Created {_describe_token(created)}, in {where}", file=sys.stderr)
    print(secret)


@token.command("list")
def list_all(project: ProjectFilter = None, data: ServerData = None) -> None:
    """List the tokens, without their secrets."""
    from ulpwatch.cli.output import format_table
    from ulpwatch_server.auth.tokens import list_tokens

    with _writing(data) as session:
        tokens = list_tokens(session, None if project is None else _project(session, project))
    rows = [
        [each.id, each.name, each.project.name if each.project else "(all)", each.scope]
        + [moment and f"{moment:%Y-%m-%d %H:%M} UTC" for moment in (each.created_at, each.revoked_at)]
        for each in tokens
    ]
    print(format_table(["id", "name", "project", "scope", "created", "revoked"], rows))


@token.command()
def revoke(
    which: Annotated[str, typer.Argument(metavar="TOKEN", help="Its id, its name or its secret.")],
    project: ProjectFilter = None,
    data: ServerData = None,
) -> None:
    """End a token, its sign-ins and its unfinished cases, at once."""
    from ulpwatch_server.auth.tokens import revoke_token

    with _writing(data) as session:
        revoked, cancelled = revoke_token(
            session, None if project is None else _project(session, project), which.strip()
        )
    print(f"Revoked {_describe_token(revoked)}.")
    if cancelled:
        print(f"Cancelled its unfinished cases: {cancelled:,}.")


@token.command()
def public(project: ProjectArgument, data: ServerData = None) -> None:
    """Let anyone read a project, its kernels and tensors included."""
    with _writing(data) as session:
        _project(session, project).public = True
    print(f"{project} is public: anyone who reaches the server can read it.")


@token.command()
def private(project: ProjectArgument, data: ServerData = None) -> None:
    """Take that back. A project is private at first."""
    with _writing(data) as session:
        _project(session, project).public = False
    print(f"{project} is private.")


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    data: ServiceData = None,
) -> None:
    """Copy the database, the tensors and the token, while the service runs."""
    from ulpwatch_server.backup import back_up

    with _service(data) as service:
        contents, damaged = back_up(service, folder)
        shared = service.ownership.is_shared()
    print(f"Backed up the database and {len(contents.tensors)} stored files to {folder}")
    if damaged:
        more = f" and {len(damaged) - _MAX_FILES_NAMED} more" if len(damaged) > _MAX_FILES_NAMED else ""
        raise InputError(
            "these files are damaged or missing in the store, and were left out: "
            f"{', '.join(damaged[:_MAX_FILES_NAMED])}{more}. Is ULPWATCH_STORAGE_URL the service's?"
        )
    if shared:
        raise InputError(
            f"the store is used by another database than {service.database.engine.url}, so this may be a "
            "backup of a stale one. Is ULPWATCH_DATABASE_URL the service's? If it is, and no other database "
            "needs the store, run `ulpwatch prune --adopt`."
        )


def restore(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `ulpwatch backup` wrote.")],
    data: ServiceData = None,
) -> None:
    """Fill an empty database and store from a backup."""
    from ulpwatch_server.backup import restore_from

    with _service(data) as service:
        contents = restore_from(service, folder)
        shared = service.ownership.is_shared()
    print(f"Restored {service.database.engine.url} and {len(contents.tensors)} stored files.")
    print("Queued cases resume when the service starts.")
    if shared:
        print("The store is tied to another database, so nothing is deleted until `ulpwatch prune --adopt`.")


def prune(
    data: ServiceData = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and delete nothing.")
    ] = False,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="First tie the store to this database, and to no other.")
    ] = False,
) -> None:
    """Drop old tensors until the store fits ULPWATCH_RETENTION_BYTES."""
    from ulpwatch_server.db.revisions import require_current
    from ulpwatch_server.retention import pruning
    from ulpwatch_server.retention.pruning import describe_prune

    with _service(data) as service:
        require_current(service.database)
        pruned = pruning.prune(service, dry_run, adopt=adopt)
        leftovers = pruning.clear_leftovers(service, dry_run)
    print(*describe_prune(pruned, leftovers, service.settings.retention_bytes, dry_run), sep="\n")


@contextmanager
def _writing(data: Path | None, may_be_new: bool = False) -> Iterator["Session"]:
    """Opens a transaction on the migrated database. Only `may_be_new` lets it create one."""
    from ulpwatch_server.service import Service
    from ulpwatch_server.settings import Settings

    settings = Settings.load(data)
    service = Service(settings)
    database = service.database
    if not (settings.database_url or Path(database.engine.url.database or "").exists()):
        if not may_be_new:
            raise InputError(f"{settings.data} holds no database", "--data")
        service.make_data_folder()
    database.migrate()
    with database.writing() as session:
        yield session


@contextmanager
def _service(data: Path | None) -> Iterator["Service"]:
    """Opens the service without migrating it, and reports a database's error as bad input."""
    from sqlalchemy.exc import DBAPIError

    from ulpwatch_server.service import Service
    from ulpwatch_server.settings import Settings

    service = Service(Settings.load(data))
    engine = service.database.engine
    try:
        yield service
    except (DBAPIError, engine.dialect.loaded_dbapi.Error) as error:
        raise InputError(f"cannot use the database {engine.url}: {getattr(error, 'orig', error)}") from None
    finally:
        engine.dispose()


def _project(session: "Session", name: str) -> "Project":
    from ulpwatch_server.auth.callers import ADMIN
    from ulpwatch_server.db.lookups import all_projects, find_project

    if found := find_project(session, name):
        return found
    raise InputError(
        unknown("project", name, [each.name for each in all_projects(session, ADMIN.visible_projects)])
    )


def _describe_token(token: "Token") -> str:
    where = f"the project {token.project.name}" if token.project else "all projects"
    return f"token {token.id}, {token.name!r}, with the scope {token.scope} in {where}"
