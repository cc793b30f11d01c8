"""Names the extra that a URL in the settings needs."""

from importlib.util import find_spec

from ulpwatch.errors import InputError
from ulpwatch_server.settings import Settings

# For each scheme, the extra and the modules of which one will do.
_DRIVERS = {
    "postgresql": ("postgres", "psycopg", "psycopg2"),
    "postgresql+psycopg": ("postgres", "psycopg"),
    "redis": ("redis", "redis"),
    "rediss": ("redis", "redis"),
    "s3": ("s3", "s3fs"),
}


def require_drivers(settings: Settings) -> None:
    for setting in ("database_url", "broker_url", "storage_url"):
        scheme = (getattr(settings, setting) or "").partition("://")[0]
        extra, *modules = _DRIVERS.get(scheme, ("",))
        if extra and not any(map(find_spec, modules)):
            advice = f"{modules[0]} is not installed: pip install 'ulpwatch[{extra}]'"
            raise InputError(advice, f"ULPWATCH_{setting.upper()}")
