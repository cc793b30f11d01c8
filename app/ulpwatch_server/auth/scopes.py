"""What a token may do. The command line imports this, so it stays light."""

from enum import StrEnum, auto

# The name of the token from ULPWATCH_ADMIN_TOKEN or the data folder.
ADMIN_NAME = "admin"


class Scope(StrEnum):
    """Each scope includes those before it."""

    read = auto()
    submit = auto()
    execute = auto()
    admin = auto()

    def includes(self, other: "Scope") -> bool:
        order = list(Scope)
        return order.index(self) >= order.index(other)
