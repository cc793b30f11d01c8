"""The OpenAPI document, and the page that shows it with no script from another host."""

import json
import shlex

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import HTMLResponse

from ulpwatch.jsonable import Json
from ulpwatch_server.problems import MEDIA_TYPE
from ulpwatch_server.rendering import render
from ulpwatch_server.web import BaseUrl

router = APIRouter()


def label_problems(app: FastAPI) -> None:
    """FastAPI files every error model under application/json."""
    for methods in app.openapi()["paths"].values():
        for operation in methods.values():
            content = operation["responses"]["4XX"]["content"]
            operation["responses"]["4XX"]["content"] = {MEDIA_TYPE: next(iter(content.values()))}


@router.get("/docs")
def reference_page(request: Request, base_url: BaseUrl) -> HTMLResponse:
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
    """Shell commands, by title."""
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
