from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool

from ulpwatch.cases.fields import Label
from ulpwatch.errors import InputError
from ulpwatch.validation import Model
from ulpwatch_server.projects.models import Project


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise InputError("expected text with no NUL character")
    return text


# PostgreSQL cannot even compare a NUL.
QueryText = Annotated[str, AfterValidator(_no_nul)]


class ProjectIn(Model):
    model_config = ConfigDict(defer_build=False)

    default_branch: Label | None = Field(None, description="Null has it guessed again.")
    public: StrictBool = Field(False, description="Whether anyone may read it, with no token.")


class ProjectOut(BaseModel):
    name: str
    default_branch: str | None = Field(description="As stated, or else as guessed from the runs.")
    public: bool
    url: str

    @classmethod
    def of(cls, project: Project, base_url: str) -> Self:
        url = f"{base_url}/projects/{project.name}"
        return cls(name=project.name, default_branch=project.trunk, public=project.public, url=url)


class SeriesOut(BaseModel):
    name: str
    device: str
