"""A worker's slot for tests that drive it step by step."""

from ulpwatch_worker.tasks import Slot
from ulpwatch_worker.verifier import Verifier


def local_slot(service, worker="w"):
    """Verifies in the test's own process, which is quick to start and sees the test's patches."""
    return Slot(service, worker, Verifier(service, None, None, lambda _: None))
