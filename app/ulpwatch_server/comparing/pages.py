import re
import shutil
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Response, UploadFile
from fastapi.responses import HTMLResponse

from ulpwatch.errors import InputError, within
from ulpwatch.rules import RULES
from ulpwatch.tensors.dtypes import DTYPES, parse_dtype
from ulpwatch.tensors.file_formats.base import StatedType
from ulpwatch.tensors.files import TensorFile, open_file
from ulpwatch.tensors.layout import parse_shape
from ulpwatch.tensors.pairing import FilePair
from ulpwatch_server.auth.callers import Caller, TheCaller
from ulpwatch_server.auth.writes import action_router
from ulpwatch_server.comparing import COMPARE
from ulpwatch_server.comparing.judging import as_label, compare_files
from ulpwatch_server.rendering import render
from ulpwatch_server.results.choosing import one_check, read_check, rule_choices
from ulpwatch_server.service import Service
from ulpwatch_server.tensors.uploads import upload_folder
from ulpwatch_server.web import TheService, see_other

router = APIRouter()
forms = action_router(lambda settings: settings.max_upload_bytes)

Typed = Annotated[str, Form(max_length=1000)]


@dataclass
class Asked:
    rule: Typed = "allclose"
    settings: Typed = ""
    dtype: Typed = ""
    expected_dtype: Typed = ""
    shape: Typed = ""
    name: Typed = ""

    def stated(self) -> tuple[StatedType, StatedType]:
        """Of the actual file, and of the reference and its bound."""
        with within("shape"):
            sizes = parse_shape(self.shape) if self.shape.strip() else None
        actual = StatedType.parse(self.dtype or None, sizes)
        with within("expected-dtype"):
            wide = parse_dtype(self.expected_dtype) if self.expected_dtype else actual.dtype
        return actual, StatedType(wide, actual.shape)


@router.get("/compare")
def compare_page(service: TheService, caller: TheCaller) -> HTMLResponse:
    return _form(service, caller, Asked())


@forms.post("/compare")
def compare_uploads(
    service: TheService,
    caller: TheCaller,
    asked: Annotated[Asked, Depends()],
    actual: UploadFile | None = None,
    expected: UploadFile | None = None,
    bound: UploadFile | None = None,
) -> Response:
    project = caller.project or COMPARE
    try:
        with one_check(), upload_folder(service) as folder:
            check, (own, wide) = read_check(asked.rule, asked.settings), asked.stated()
            uploads = [("actual", actual, own), ("expected", expected, wide)]
            if RULES[check["rule"]].takes_bound:
                uploads.append(("bound", bound, wide))
            elif bound and bound.filename:
                raise InputError(f"{check['rule']} takes no bound")
            files = FilePair(*(_open(upload, Path(folder, role), stated) for role, upload, stated in uploads))
            return see_other(compare_files(service, project, files.pick(asked.name.strip() or None), [check]))
    except InputError as error:
        return _form(service, caller, asked, _without_options(str(error)))


def _without_options(message: str) -> str:
    """The readers of files advise in the words of the command line."""
    return message.replace("give it with --dtype", "choose its dtype").replace("shape: --shape", "shape")


def _open(upload: UploadFile | None, path: Path, stated: StatedType) -> TensorFile:
    """Of the sender's name, only a plain suffix reaches the disk: it helps to tell the format."""
    if upload is None or not upload.filename:
        raise InputError(f"choose a file as {path.name}")
    suffix = re.search(r"\.[a-zA-Z0-9]{1,16}\Z", upload.filename)
    path = path.with_suffix(suffix[0] if suffix else "")
    with path.open("wb") as copy:
        shutil.copyfileobj(upload.file, copy)
    return open_file(path, stated, as_label(upload.filename))


def _form(service: Service, caller: Caller, asked: Asked, refusal: str | None = None) -> HTMLResponse:
    return render(
        "compare.html",
        status=HTTPStatus.UNPROCESSABLE_ENTITY if refusal else HTTPStatus.OK,
        asked=asked,
        kept_in=caller.project or COMPARE,
        refusal=refusal,
        rules=rule_choices(has_op=False, has_bound=True),
        dtypes=list(DTYPES),
        limit=service.settings.max_upload_bytes,
    )
