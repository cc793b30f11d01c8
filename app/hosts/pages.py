from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from app.hosts.queries import all_workers, unserved_queues
from app.rendering import render
from app.web import Reading

router = APIRouter()


@router.get("/workers")
def workers_page(session: Reading) -> HTMLResponse:
    return render("workers.html", workers=all_workers(session), unserved=unserved_queues(session))
