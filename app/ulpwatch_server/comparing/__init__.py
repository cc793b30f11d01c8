"""Two uploaded files, judged at once."""

from ulpwatch_server.runs.models import Run

# The project for a token that has none. In any other it is the branch, so that no real one is affected.
COMPARE = "compare"


def is_comparison(run: Run) -> bool:
    return COMPARE in (run.project.name, run.branch) and not run.commit
