import contextlib
import zlib

import pytest

from ulpwatch.execution.check import without_diagnosis


@pytest.fixture
def seldom_diagnosed(request):
    """For a sweep that reads no finding. A fixed fifth of it still shows that the search for one works."""
    is_diagnosed = zlib.crc32(request.node.name.encode()) % 5 == 0
    with contextlib.nullcontext() if is_diagnosed else without_diagnosis():
        yield
