"""Builds the web application, and serves the page that documents its API."""

import gc
import json
import shlex
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from ulpwatch.jsonable import Json
from ulpwatch_server.auth import pages as auth_pages
from ulpwatch_server.auth.exposure import Exposure
from ulpwatch_server.auth.gate import Gate
from ulpwatch_server.auth.tokens import admin_token
from ulpwatch_server.compare import files as file_comparison
from ulpwatch_server.compare import runs as run_comparison
from ulpwatch_server.history import api as history_api
from ulpwatch_server.history import pages as history_pages
from ulpwatch_server.monitoring.routes import HealthCheck, metrics
from ulpwatch_server.notifications import addresses
from ulpwatch_server.projects import api as project_api
from ulpwatch_server.projects import pages as project_pages
from ulpwatch_server.results import api as result_api
from ulpwatch_server.results import pages as result_pages
from ulpwatch_server.runs import api as run_api
from ulpwatch_server.runs import pages as run_pages
from ulpwatch_server.service import Service
from ulpwatch_server.tensors import api as tensor_api
from ulpwatch_server.web import errors
from ulpwatch_server.web.dependencies import BaseUrl, render
from ulpwatch_server.web.request_limits import RateLimits
from ulpwatch_server.web.security_headers import AppWithSecurityHeaders
from ulpwatch_server.workers import routes as worker_routes

_REFUSAL = {"model": errors.Problem, "description": "The request was refused, and nothing was stored."}
# The OpenAPI document lists the routes in this order.
_API_ROUTERS = (
    run_api.writes,
    run_api.actions,
    tensor_api.writes,
    tensor_api.lookups,
    history_api.writes,
    project_api.writes,
    run_api.reads,
    result_api.reads,
    history_api.reads,
    run_comparison.reads,
    project_api.reads,
    addresses.reads,
    tensor_api.reads,
    worker_routes.reads,
)
_PAGE_ROUTERS = (
    project_pages.router,
    history_pages.router,
    run_comparison.router,
    run_pages.router,
    run_pages.forms,
    result_pages.router,
    result_pages.forms,
    file_comparison.router,
    file_comparison.forms,
    auth_pages.router,
    auth_pages.forms,
    worker_routes.router,
)


class _App(AppWithSecurityHeaders):
    def openapi(self) -> Json:
        """Gives error responses their media type. FastAPI lists them all as application/json."""
        document = super().openapi()
        for methods in document["paths"].values():
            for operation in methods.values():
                refusal = operation["responses"]["4XX"]
                refusal["content"] = {errors.MEDIA_TYPE: next(iter(refusal["content"].values()))}
        return document


def create_app(service: Service, listens_on: str = "127.0.0.1") -> FastAPI:
    """`listens_on` is the address that the server binds. It decides whether reading needs a sign-in."""
    # A page holds thousands of rows at once. At Python's default, a sixth of its time goes to searching them.
    gc.set_threshold(50_000, 2)
    app = _App(title="ulpwatch", version=version("ulpwatch"), docs_url=None, redoc_url=None)
    app.state.service = service
    app.state.admin_token = admin_token(service.settings)
    app.state.exposure = Exposure.of(service.settings, listens_on)
    app.state.rates = RateLimits(service.settings.requests_per_minute)
    app.state.large_runs = run_api.LargeRuns()
    app.add_middleware(Gate, app)
    errors.install_handlers(app)
    for router in _API_ROUTERS:
        app.include_router(router, prefix="/api/v1", responses={"4XX": _REFUSAL})
    for router in _PAGE_ROUTERS:
        app.include_router(router, include_in_schema=False)
    app.add_api_route("/docs", _reference_page, include_in_schema=False)
    app.add_api_route("/healthz", HealthCheck(service).report, include_in_schema=False)
    app.add_api_route("/metrics", metrics, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("ulpwatch.templates", "static")]))
    return app


def _reference_page(request: Request, base_url: BaseUrl) -> HTMLResponse:
    """Shows the OpenAPI document. FastAPI's own page would load scripts from another host."""
    operations = [
        {
            **operation,
            "method": method.upper(),
            "path": path,
            "examples": _examples(base_url + path, operation),
        }
        for path, methods in request.app.openapi()["paths"].items()
        for method, operation in methods.items()
    ]
    return render("reference.html", operations=operations)


def _examples(url: str, operation: Json) -> dict[str, str]:
    """Returns example `curl` commands for an operation, by title."""
    content = operation.get("requestBody", {}).get("content", {})
    start = 'curl -H "Authorization: Bearer $ULPWATCH_TOKEN"'
    if "application/octet-stream" in content:
        return {"A NumPy file": f"{start} --data-binary @output.npy {shlex.quote(url + '?project=hello')}"}
    return {
        example["summary"]: (
            f"{start} -H 'Content-Type: application/json' \\\n"
            f"  {shlex.quote(url)} -d {shlex.quote(json.dumps(example['value'], indent=2))}"
        )
        for example in content.get("application/json", {}).get("examples", {}).values()
    }
