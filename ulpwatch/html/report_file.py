"""The result page as one file, for `ulpwatch compare --html`."""

import base64
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from markupsafe import Markup

from ulpwatch.api import Checks
from ulpwatch.execution.assess import Assessed
from ulpwatch.file_comparison import judge_pair
from ulpwatch.html.explorer.embedding import for_tensors
from ulpwatch.html.explorer.layers import elements_of
from ulpwatch.html.heatmap import Scale, render_png
from ulpwatch.html.rendering import STATUS_ORDER, render_text
from ulpwatch.html.report_context import Shown
from ulpwatch.html.scatter import scatter_of
from ulpwatch.jsonable import Json
from ulpwatch.tensors.pairing import Files

# For the reports of many tensors together. The table lists every tensor whatever it takes.
MAX_REPORTS = 50
REPORTS_BYTES = 2**23
_PICTURE_SIZE = 512


class Picture(NamedTuple):
    address: str
    legend: list[tuple[str, str]]


def report_page(files: Files, checks: Checks | None, found: Assessed | Json) -> str:
    """`found` is one comparison, or the results of many."""
    if isinstance(found, Assessed):
        return render_text("result/file.html", offline=True, files=files, shown=_shown(found, True))
    results = sorted(found["results"], key=lambda result: STATUS_ORDER.index(result["status"]))
    failed = [result["name"] for result in results if result["status"] == "failed"]
    counts = Counter(result["status"] for result in results)
    return render_text(
        "result/files.html",
        offline=True,
        files=files,
        status=found["status"],
        results=results,
        tally={"counts": counts},
        reports=dict(_reports(files, checks, failed)),
    )


def _reports(files: Files, checks: Checks | None, names: list[str]) -> Iterator[tuple[str, Markup]]:
    """Each pair is judged again, so that only one is in memory. The first has the page's explorer."""
    spent = 0
    for number, name in enumerate(names[:MAX_REPORTS]):
        if spent > REPORTS_BYTES:
            return
        judged = judge_pair(files.pick(name).read(), checks)
        shown = _shown(judged, explored=number == 0)
        picture = _picture(judged, shown.report) if number and judged.report.stats.count else None
        text = render_text("result/tensor.html", offline=True, shown=shown, picture=picture)
        spent += len(text)
        yield name, Markup(text)


def _shown(judged: Assessed, explored: bool) -> Shown:
    report, actual, expected = judged[:3]
    assert expected is not None, "two files are never sampled"
    embedding = for_tensors(report, actual, expected) if explored else None
    described = report.to_dict()
    return Shown.of(described, embedding, scatter_of(elements_of(judged, described)))


def _picture(judged: Assessed, report: Json) -> Picture:
    png = render_png(judged.report.heatmap.cells, report, _PICTURE_SIZE)
    return Picture(f"data:image/png;base64,{base64.b64encode(png).decode()}", Scale.of(report).legend())
