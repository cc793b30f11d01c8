"""The web application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from ulpwatch_server import problems, reference
from ulpwatch_server.auth import pages as auth_pages
from ulpwatch_server.auth.exposure import Exposure
from ulpwatch_server.auth.gate import Checking, admit, recognise
from ulpwatch_server.auth.tokens import admin_token
from ulpwatch_server.browsing import BrowsedApp
from ulpwatch_server.comparing import pages as compare_pages
from ulpwatch_server.explorer import routes as explorer_routes
from ulpwatch_server.health import Health
from ulpwatch_server.history import api as history_api
from ulpwatch_server.history import badge, compare_api
from ulpwatch_server.history import pages as history_pages
from ulpwatch_server.hosts import api as host_api
from ulpwatch_server.hosts import pages as host_pages
from ulpwatch_server.metrics import metrics
from ulpwatch_server.projects import api as project_api
from ulpwatch_server.projects import pages as project_pages
from ulpwatch_server.results import api as result_api
from ulpwatch_server.results import pages as result_pages
from ulpwatch_server.runs import actions as run_actions
from ulpwatch_server.runs import api as run_api
from ulpwatch_server.runs import pages as run_pages
from ulpwatch_server.runs.request_limits import LargeRuns
from ulpwatch_server.screening import Rates, screen
from ulpwatch_server.service import Service
from ulpwatch_server.tensors import api as tensor_api


def create_app(service: Service, listens_on: str = "127.0.0.1") -> FastAPI:
    app = BrowsedApp(title="ulpwatch", version=version("ulpwatch"), docs_url=None, redoc_url=None)
    app.state.service = service
    app.state.admin_token = admin_token(service.settings)
    app.state.exposure = Exposure.of(service.settings, listens_on)
    app.state.rates = Rates(service.settings.requests_per_minute)
    app.state.large_runs = LargeRuns()
    # The last to be added is the first to run.
    app.add_middleware(Checking, admit, app)
    app.add_middleware(Checking, screen, app)
    app.add_middleware(Checking, recognise, app)
    problems.install_handlers(app)
    refusal = {"model": problems.Problem, "description": "The request was refused, and nothing was stored."}
    for router in (
        run_api.writes,
        run_actions.writes,
        tensor_api.writes,
        history_api.writes,
        project_api.writes,
        run_api.reads,
        result_api.reads,
        history_api.reads,
        compare_api.reads,
        project_api.reads,
        badge.reads,
        tensor_api.reads,
        host_api.reads,
    ):
        app.include_router(router, prefix="/api/v1", responses={"4XX": refusal})
    for router in (
        project_pages.router,
        history_pages.router,
        run_pages.router,
        run_actions.forms,
        result_pages.router,
        result_pages.forms,
        explorer_routes.router,
        compare_pages.router,
        compare_pages.forms,
        auth_pages.router,
        auth_pages.forms,
        host_pages.router,
        reference.router,
    ):
        app.include_router(router, include_in_schema=False)
    app.add_api_route("/healthz", Health(service).report, include_in_schema=False)
    app.add_api_route("/metrics", metrics, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("ulpwatch.templates", "static")]))
    reference.label_problems(app)
    return app
