"""Sign-ins. The cookie is a random secret that names a row, so deleting the row ends every copy of it."""

import hmac
import secrets
from datetime import timedelta

from fastapi import Request
from sqlalchemy import delete, or_, select

from ulpwatch_server.auth.models import SignIn
from ulpwatch_server.database import now
from ulpwatch_server.web import service_of

LIFETIME_S = 14 * 86_400


def cookie_name(request: Request) -> str:
    """Browsers share cookies between the ports of a host, and each server there has its own token."""
    return f"ulpwatch-{request.url.port or ''}"


def cookie_of(request: Request) -> str:
    return request.cookies.get(cookie_name(request), "")


def start_sign_in(request: Request, token_digest: str) -> str:
    """Returns the new cookie. The sign-in that it replaces ends."""
    end_sign_in(request)
    cookie, expires_at = secrets.token_urlsafe(32), now() + timedelta(seconds=LIFETIME_S)
    with service_of(request).database.writing() as session:
        session.add(SignIn(digest=_digest(request, cookie), token_digest=token_digest, expires_at=expires_at))
    return cookie


def end_sign_in(request: Request) -> None:
    """Also clears the rows that have expired."""
    own = SignIn.digest == _digest(request, cookie_of(request))
    with service_of(request).database.writing() as session:
        session.execute(delete(SignIn).where(or_(own, SignIn.expires_at <= now())))


def signed_in_with(request: Request) -> str | None:
    """The token's digest, which is empty for the admin token."""
    live = SignIn.digest == _digest(request, cookie_of(request)), SignIn.expires_at > now()
    with service_of(request).database.reading() as session:
        return session.scalar(select(SignIn.token_digest).where(*live))


def _digest(request: Request, cookie: str) -> str:
    """Keyed by the admin token, so replacing that ends every sign-in."""
    return hmac.new(request.app.state.admin_token.encode(), cookie.encode(), "sha256").hexdigest()
