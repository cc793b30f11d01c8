"""Creates and revokes tokens. The database holds only their digests, and the admin token has no row."""

import hashlib
import os
import secrets
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from ulpwatch.client.data_folder import TOKEN_FILE
from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_NAME_LENGTH
from ulpwatch_server.auth.scopes import ADMIN_NAME, Scope
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.lookups import cancel_results
from ulpwatch_server.db.tables import Project, Result, Run, Token
from ulpwatch_server.settings import Settings

# Secret scanners can look for this prefix, and it keeps a token from starting with a dash.
_PREFIX = "ulpw_"


def admin_token(settings: Settings) -> str:
    """Returns the configured admin token, or else the one in the data folder, which is made on first use."""
    if settings.admin_token:
        return settings.admin_token.get_secret_value()
    path = settings.data / TOKEN_FILE
    if not path.exists() or not path.read_text().strip():
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            print(secrets.token_urlsafe(32), file=file)
    return path.read_text().strip()


def digest_of(secret: str) -> str:
    """A secret is 256 random bits, so salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="backslashreplace")).hexdigest()


def find_token(session: Session, digest: str) -> Token | None:
    return session.scalar(select(Token).where(Token.digest == digest))


def list_tokens(session: Session, project: Project | None) -> Sequence[Token]:
    query = select(Token).order_by(Token.id)
    return session.scalars(query.where(Token.project_id == project.id) if project else query).all()


def create_token(
    session: Session, project: Project | None, scope: Scope, name: str | None
) -> tuple[Token, str]:
    """Returns the token and its secret, which cannot be shown again. With no project, it is for all."""
    if name is not None:
        _check_name(session, project, name)
    secret = _PREFIX + secrets.token_urlsafe(32)
    token = Token(project=project, scope=scope.value, name=name or "", digest=digest_of(secret))
    session.add(token)
    session.flush()
    token.name = name or f"{scope}-{token.id}"
    return token, secret


def revoke_token(session: Session, project: Project | None, which: str) -> tuple[Token, int]:
    """Returns the token, and how many of its cases were cancelled.

    `which` is an id, a name or the secret. Revoking twice is no error.
    """
    digest = digest_of(which)
    named = [t for t in list_tokens(session, project) if which in (str(t.id), t.name) or t.digest == digest]
    live = [token for token in named if not token.revoked_at]
    if not named:
        raise InputError("no token has this id, name or secret. `ulpwatch token list` shows them.")
    if len(live) > 1:
        ids = ", ".join(str(token.id) for token in live)
        raise InputError(f"several tokens have this name. Give --project, or one of the ids {ids}.")
    token = (live or named)[-1]
    token.revoked_at = token.revoked_at or now()
    # This waits for any run that the token is posting, which is then cancelled too.
    session.flush()
    return token, cancel_results(session, Result.run_id.in_(select(Run.id).filter_by(token_id=token.id)))


def _check_name(session: Session, project: Project | None, name: str) -> None:
    if not (name and name == name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise InputError(
            f"a name is one line of 1 to {MAX_NAME_LENGTH} characters, with no outer spaces", "--name"
        )
    if name.isdecimal():
        raise InputError("a number would be taken for a token's id", "--name")
    if name.casefold() == ADMIN_NAME:
        raise InputError(f"{ADMIN_NAME!r} is the name of the service's own token", "--name")
    for other in list_tokens(session, project):
        if other.name == name and other.project is project and not other.revoked_at:
            raise InputError(f"token {other.id} has this name. Revoke it, or choose another.", "--name")
