"""What must be true afterwards, read from PostgreSQL and the store without the service's help."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.soak.faults import CUT_PROJECT
from benchmarks.soak.lab import Lab
from benchmarks.soak.load import VERDICTS
from ulpwatch_server.storage.store import TensorStore

UNFINISHED = "('queued', 'running')"
# Logs each write that makes a result final, and any that touches or deletes a final one.
_WITNESS = f"""
CREATE TABLE final_writes (result_id bigint, earlier text);
CREATE FUNCTION witness() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF TG_OP = 'DELETE' OR OLD.status NOT IN {UNFINISHED} OR NEW.status NOT IN {UNFINISHED} THEN
        INSERT INTO final_writes VALUES (OLD.id, OLD.status);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER witness AFTER UPDATE OR DELETE ON results FOR EACH ROW EXECUTE FUNCTION witness()
"""


def install_witness(lab: Lab) -> None:
    lab.sql(_WITNESS)


def violations(lab: Lab, accepted: dict[int, int]) -> list[str]:
    return [*_of_runs(lab, accepted), *_of_writes(lab), *_of_verdicts(lab), *_of_tensors(lab)]


def _of_runs(lab: Lab, accepted: dict[int, int]) -> Iterator[str]:
    counted = (
        "SELECT runs.id, count(name), count(DISTINCT name) FROM runs LEFT JOIN results ON run_id = runs.id"
    )
    stored = {run: counts for run, *counts in lab.sql(f"{counted} GROUP BY runs.id")}
    for run in sorted(stored.keys() | accepted.keys()):
        if stored.get(run) != [accepted.get(run)] * 2:
            yield f"run {run} had {accepted.get(run)} cases, and has {stored.get(run)} results and names"


def _of_writes(lab: Lab) -> Iterator[str]:
    writes = Counter(result for (result,) in lab.sql("SELECT result_id FROM final_writes"))
    for (result,) in lab.sql("SELECT id FROM results UNION SELECT result_id FROM final_writes"):
        if writes[result] != 1:
            yield f"result {result} had {writes[result]} final writes"


def _of_verdicts(lab: Lab) -> Iterator[str]:
    for result in lab.sql("SELECT id, name, base_name, status, error_kind, error_message FROM results"):
        if (result.status, result.error_kind) not in (
            VERDICTS[result.base_name],
            ("error", "infrastructure"),
        ):
            yield f"result {result.id}, {result.name}, is {result.status}: {result.error_message}"


def _of_tensors(lab: Lab) -> Iterator[str]:
    kept = {identifier for (identifier,) in lab.sql("SELECT id FROM tensors")}
    for result, *named in lab.sql("SELECT id, actual_id, expected_id FROM results WHERE status = 'failed'"):
        if not kept.issuperset(named):
            yield f"the failure {result} lacks its tensors"
    store = TensorStore(str(lab.store))
    for identifier in kept:
        try:
            store.get(identifier)
        except OSError as error:
            yield f"a kept tensor does not open: {error}"
    if lab.sql(
        f"SELECT 1 FROM tensors JOIN projects ON projects.id = project_id WHERE name = '{CUT_PROJECT}'"
    ):
        yield "an upload that was cut short was kept"
