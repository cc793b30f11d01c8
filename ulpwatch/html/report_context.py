"""What the sections of a report need, on the server's page and in a file alike."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlencode

from ulpwatch.html.charts import Buffer, Histogram, buffer_of, histogram_of
from ulpwatch.html.explorer.embedding import element_query
from ulpwatch.html.scatter import Scatter
from ulpwatch.jsonable import Json
from ulpwatch.report.summary import element_figures


@dataclass(frozen=True)
class Shown:
    report: Json
    # None where the page has no explorer for this report.
    embedding: Json | None
    part: str | None
    histogram: Histogram | None
    scatter: Scatter | None
    buffer: Buffer | None

    @classmethod
    def of(
        cls, report: Json, embedding: Json | None, scatter: Scatter | None, part: str | None = None
    ) -> Self:
        return cls(report, embedding, part, histogram_of(report["stats"]), scatter, buffer_of(report))

    def column(self, entries: list[Json], side: int) -> list[str]:
        """Actual (0) or expected (1). Padded, so that set flush right in a fixed pitch the points line up."""
        texts = [element_figures(entry, self.report["dtype"])[side] for entry in entries]
        tails = [len(re.sub(r"^[^.\d]*[\d,]*", "", text)) for text in texts]
        return [text + " " * (max(tails) - tail) for text, tail in zip(texts, tails, strict=True)]

    def address_of(self, index: list[int]) -> str:
        part = f"{urlencode({'part': self.part})}&" if self.part is not None else ""
        return f"?{part}{element_query(index)}#explorer"
