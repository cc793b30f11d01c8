"""What the templates need to draw a report, and the self-contained pages of `--html`."""

import base64
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self, TypeVar
from urllib.parse import urlencode

from markupsafe import Markup

from ulpwatch.api import Checks, Comparison
from ulpwatch.execution.check import CheckedOutput
from ulpwatch.file_comparison import judge_pair
from ulpwatch.html.charts import GuardDiagram, Histogram, Scatter, guard_diagram_of, histogram_of, scatter_of
from ulpwatch.html.explorer.embedding import element_query, offline_embedding
from ulpwatch.html.explorer.layers import elements_of
from ulpwatch.html.heatmap import ColourScale, render_png
from ulpwatch.html.model_view import ModelView
from ulpwatch.html.rendering import STATUS_ORDER, render_text
from ulpwatch.jsonable import Json
from ulpwatch.report.summary import element_figures
from ulpwatch.tensors.pairing import FilePair

# Limits on the full reports in a page of many tensors. Its table always lists every tensor.
MAX_REPORTS = 50
MAX_REPORTS_BYTES = 2**23
_THUMBNAIL_SIZE = 512

Key = TypeVar("Key")


@dataclass(frozen=True)
class ReportContext:
    """A report with its charts, as templates/report.html takes it. `part` names one of several outputs."""

    report: Json
    # None where the page has no explorer for this report.
    embedding: Json | None
    part: str | None
    histogram: Histogram | None
    scatter: Scatter | None
    guard_diagram: GuardDiagram | None

    @classmethod
    def of(
        cls, report: Json, embedding: Json | None, scatter: Scatter | None, part: str | None = None
    ) -> Self:
        return cls(report, embedding, part, histogram_of(report["stats"]), scatter, guard_diagram_of(report))

    def aligned_values(self, entries: list[Json], side: int) -> list[str]:
        """The entries' actual (side 0) or expected (side 1) values, padded so that decimal points line up."""
        texts = [element_figures(entry, self.report["dtype"])[side] for entry in entries]
        tails = [len(re.sub(r"^[^.\d]*[\d,]*", "", text)) for text in texts]
        return [text + " " * (max(tails) - tail) for text, tail in zip(texts, tails, strict=True)]

    def element_url(self, index: list[int]) -> str:
        part = f"{urlencode({'part': self.part})}&" if self.part is not None else ""
        return f"?{part}{element_query(index)}#explorer"


class _Thumbnail(NamedTuple):
    address: str
    legend: list[tuple[str, str]]


def render_offline_page(files: FilePair, checks: Checks | None, found: CheckedOutput | Json) -> str:
    """The page for one comparison, or for the results of many that were matched by name."""
    if isinstance(found, CheckedOutput):
        return render_text(
            "result/file.html", offline=True, files=files, report_context=_report_context(found, True)
        )
    results = sorted(found["results"], key=lambda result: STATUS_ORDER.index(result["status"]))
    failed = [result["name"] for result in results if result["status"] == "failed"]
    counts = Counter(result["status"] for result in results)
    # Each pair is judged again, so that only one is in memory at a time.
    judged = ((name, judge_pair(files.pick(name).read(), checks)) for name in failed)
    return render_text(
        "result/files.html",
        offline=True,
        files=files,
        status=found["status"],
        results=results,
        tally={"counts": counts},
        reports=dict(_sections(judged, is_file=True)),
    )


def render_model_page(title: str, comparison: Comparison) -> str:
    """The page for a model: its layers, and the reports of those that failed."""
    report = comparison.report.to_dict()
    model = ModelView.of(report)
    failed = ((row.number, comparison.outputs[row.name]) for row in model.with_status("failed"))
    reports = dict(_sections(failed, is_file=False))
    return render_text(
        "result/model_file.html", offline=True, title=title, report=report, model=model, reports=reports
    )


def _sections(failures: Iterable[tuple[Key, CheckedOutput]], is_file: bool) -> Iterator[tuple[Key, Markup]]:
    """Renders the first failures. Only one gets an explorer, and the others a thumbnail."""
    total_bytes = 0
    for number, (key, judged) in enumerate(islice(failures, MAX_REPORTS)):
        context = _report_context(judged, with_explorer=number == 0)
        has_picture = judged.report.stats.count and not context.embedding
        picture = _thumbnail(judged, context.report) if has_picture else None
        text = render_text(
            "result/tensor.html", offline=True, report_context=context, picture=picture, is_file=is_file
        )
        yield key, Markup(text)
        if (total_bytes := total_bytes + len(text)) > MAX_REPORTS_BYTES:
            return


def _report_context(judged: CheckedOutput, with_explorer: bool) -> ReportContext:
    report, actual, expected = judged[:3]
    described = report.to_dict()
    if expected is None:
        return ReportContext.of(described, None, None)
    embedding = offline_embedding(report, actual, expected, judged.reference) if with_explorer else None
    return ReportContext.of(described, embedding, scatter_of(elements_of(judged, described)))


def _thumbnail(judged: CheckedOutput, report: Json) -> _Thumbnail:
    png = render_png(judged.report.heatmap.cells, report, _THUMBNAIL_SIZE)
    return _Thumbnail(
        f"data:image/png;base64,{base64.b64encode(png).decode()}", ColourScale.of(report).legend()
    )
