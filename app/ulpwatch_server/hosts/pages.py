from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from ulpwatch_server.hosts.queries import all_workers, unserved_queues
from ulpwatch_server.rendering import render
from ulpwatch_server.web import Reading

router = APIRouter()


@router.get("/workers")
def workers_page(session: Reading) -> HTMLResponse:
    return render("workers.html", workers=all_workers(session), unserved=unserved_queues(session))
