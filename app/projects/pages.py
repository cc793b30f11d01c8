from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from app.projects.queries import all_projects, get_project
from app.rendering import render
from app.runs.queries import count_results, latest_runs, list_runs
from app.web import BaseUrl, Paged, Reading

router = APIRouter()


@router.get("/")
def projects_page(session: Reading, base_url: BaseUrl) -> HTMLResponse:
    runs = latest_runs(session)
    return render(
        "projects.html",
        projects=all_projects(session),
        latest={run.project_id: run for run in runs},
        tallies=count_results(session, runs),
        base_url=base_url,
    )


@router.get("/projects/{name}")
def project_page(name: str, session: Reading, paging: Paged) -> HTMLResponse:
    project = get_project(session, name)
    runs, older = paging.split(list_runs(session, project, paging))
    return render(
        "project.html", project=project, runs=runs, older=older, tallies=count_results(session, runs)
    )
