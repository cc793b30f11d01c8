"""Times heatmap tiles and element windows over HTTP, for failures of 2^26 and of 2^20 elements."""

import time
from collections.abc import Iterator
from functools import partial

import httpx

from benchmarks.speed.server import RunningServer, start_server
from benchmarks.speed.timing import Ratio, Row, median_times
from ulpwatch.html.explorer.planes import Plane

_SIDES = (2**13, 2**10)
_SOURCE = """
void kernel(float *a, float *b, float *out, int n) {
    for (int i = 0; i < n * n; i++) out[i] = a[i] * b[i] + (i % n == n - 1);
}
"""


def _fail(server: RunningServer, side: int) -> int:
    case = {
        "name": "mul",
        "op": "mul",
        "dims": {"N": side},
        "inputs": {"a": {"shape": ["N", "N"]}, "b": {"shape": ["N", "N"]}},
        "kernel": {"backend": "c", "source": _SOURCE, "entry": "kernel", "args": ["a", "b", "out", "N"]},
    }
    (result,) = server.finished("speed", case)
    assert result["status"] == "failed", result
    return int(result["id"])


def _requests(result_id: int, side: int) -> dict[str, str]:
    plane, api = Plane.matrix(side, side), f"/api/v1/results/{result_id}"
    tile = f"/results/{result_id}/explorer/tile?plane={plane}&view=allowance&row=0&col=0&level="
    return {
        "tile of the whole tensor": f"{tile}{plane.top_level}",
        "tile of a quarter": f"{tile}{plane.top_level - 1}",
        "tile with cells of 4 by 4": f"{tile}2",
        "tile with cells of 2 by 2": f"{tile}1",
        "tile of single elements": f"{tile}0",
        "`heatmap.png`": f"{api}/heatmap.png",
        "`elements`, 16 by 16": f"{api}/elements",
        "`elements`, 256 by 256": f"{api}/elements?rows=256&cols=256",
    }


def rows() -> Iterator[Row]:
    with start_server() as server, httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:

        def get(path: str) -> float:
            started = time.perf_counter()
            http.get(path).raise_for_status()
            return time.perf_counter() - started

        # A third result pays for the server's own first use of each route.
        for path in _requests(_fail(server, 512), 512).values():
            get(path)
        large, small = (_requests(_fail(server, side), side) for side in _SIDES)
        for name in large:
            yield Ratio(f"{name} of 2^26, first request", get(large[name]), "2^20", get(small[name]), 3)
            later, peer = median_times(partial(get, large[name]), partial(get, small[name]), warm=False)
            yield Ratio("the same, later", later, "2^20", peer, 3)
