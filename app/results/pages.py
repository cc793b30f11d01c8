from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from app.rendering import render
from app.results.evidence import tensor_names
from app.results.heatmaps import figure_of
from app.results.queries import get_result
from app.web import Reading

router = APIRouter()

_PICTURE_SIZE = 1024


@router.get("/results/{result_id:int}")
def result_page(result_id: int, session: Reading) -> HTMLResponse:
    result = get_result(session, result_id)
    figure = figure_of(result.report, _PICTURE_SIZE) if result.report and result.heatmap_id else None
    return render(
        "result.html", result=result, report=result.report, figure=figure, tensors=tensor_names(result)
    )
