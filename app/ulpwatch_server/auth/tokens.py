"""The admin token."""

import os
import secrets

from ulpwatch.client.data_folder import TOKEN_FILE
from ulpwatch_server.settings import Settings


def admin_token(settings: Settings) -> str:
    """The configured one, or else the one in the data folder, which is made on first use."""
    if settings.admin_token:
        return settings.admin_token.get_secret_value()
    path = settings.data / TOKEN_FILE
    if not path.exists() or not path.read_text().strip():
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            print(secrets.token_urlsafe(32), file=file)
    return path.read_text().strip()
