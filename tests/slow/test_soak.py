"""The soak in short: every kind of fault once."""

import shutil

from benchmarks.soak import audit
from benchmarks.soak.lab import CannotMountError, running_lab
from benchmarks.soak.run import soak
from tests.conftest import need
from tests.services import postgres_programs

KINDS = 13
CASES = 16 * KINDS


def test_no_fault_loses_or_changes_a_verdict():
    need(postgres_programs() and shutil.which("redis-server"), "install postgresql and redis-server")
    try:
        with running_lab() as lab:
            result = soak(lab, CASES, KINDS, seed=1)
            logs = "".join(command.log.read_text() for command in [lab.api, *lab.workers])
            assert result.violations == [], logs
            # The audit must be able to object.
            lab.sql("UPDATE results SET status = 'passed' WHERE name LIKE 'crash%' AND run_id = 1")
            next(lab.store.glob("*/" + "?" * 64)).write_bytes(b"")
            objections = "\n".join(audit.violations(lab, {}))
    except CannotMountError as error:
        need(False, str(error))
    assert all(words in objections for words in ("run 1 had", "2 final writes", "is passed", "does not open"))
    assert len(result.struck.keys() | {"kill a compiler"}) == KINDS
    assert result.figures["cases accepted"] == CASES
    assert result.figures["cases claimed more than once"] > 0
    # It takes three faults on one case.
    assert result.figures["infrastructure errors"] <= 2
