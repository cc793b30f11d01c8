"""What the explorer's script fetches. These routes are no part of the public API."""

import math
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.responses import JSONResponse

from ulpwatch.errors import InputError, unknown
from ulpwatch.html.explorer.planes import Plane
from ulpwatch_server.explorer.kept import Kept
from ulpwatch_server.problems import NotFoundError
from ulpwatch_server.results.api import Viewed
from ulpwatch_server.web import Reading, TheService

router = APIRouter()

_CACHED = {"Cache-Control": "private, max-age=3600"}
Place = Annotated[int, Query(ge=0, lt=2**56)]


def _kept(viewed: Viewed, session: Reading, service: TheService) -> Kept:
    if kept := Kept.of(session, service.store, viewed):
        return kept
    raise NotFoundError(viewed.why_not_kept if viewed.report else "This result has no output.")


Explored = Annotated[Kept, Depends(_kept)]


@dataclass
class Wanted:
    plane: str
    view: str
    level: Annotated[int, Query(ge=0, le=56)]
    row: Place
    col: Place

    def checked(self, kept: Kept) -> tuple[Plane, str, int, int, int]:
        if self.view not in kept.views:
            raise InputError(unknown("view of this result", self.view, kept.views), "view")
        plane = Plane.parse(self.plane, math.prod(kept.report["shape"]))
        return plane, self.view, self.level, self.row, self.col


@router.get("/results/{result_id:id}/explorer/tile")
def read_tile(kept: Explored, wanted: Annotated[Wanted, Depends()]) -> JSONResponse:
    """`row` and `col` count the level's tiles."""
    return JSONResponse(kept.tile(*wanted.checked(kept)), headers=_CACHED)


@router.get("/results/{result_id:id}/explorer/element")
def read_element(kept: Explored, wanted: Annotated[Wanted, Depends()]) -> JSONResponse:
    """`row` and `col` count the level's cells."""
    return JSONResponse(kept.worst_in_cell(*wanted.checked(kept)), headers=_CACHED)
