"""What a token may do. The command line imports this, so it stays light."""

from enum import StrEnum, auto

# What acknowledgements record for the token from ULPWATCH_ADMIN_TOKEN or the data folder.
ADMIN_NAME = "admin"


class Scope(StrEnum):
    """Each includes those before it."""

    read = auto()
    submit = auto()
    execute = auto()
    admin = auto()

    def includes(self, other: "Scope") -> bool:
        order = list(Scope)
        return order.index(self) >= order.index(other)
