import numpy as np
import pytest

from ulpwatch import InputError
from ulpwatch.cases.run_plan import plan_run
from ulpwatch.cases.suite import read_suite
from ulpwatch.tensors.identity import tensor_id

VALUES = np.random.default_rng(2).normal(size=(2, 3))


@pytest.fixture
def read(tmp_path):
    np.savez(tmp_path / "a.npz", x=VALUES, y=VALUES + 1, bent=VALUES.T, extra=VALUES)
    np.savez(tmp_path / "e.npz", x=VALUES, y=VALUES, bent=VALUES, lost=VALUES)
    np.savetxt(tmp_path / "x.csv", VALUES, delimiter=",")

    def read(case, **options):
        (tmp_path / "suite.toml").write_text(f'[[cases]]\nname = "c"\n{case}')
        suite = read_suite(tmp_path / "suite.toml", **options)
        plan_run(suite.cases, suite.describe)
        return suite

    return read


def test_many_tensors_make_a_case_for_each_name(read):
    both = 'actual.file = "a.npz"\nexpected.file = "e.npz"'
    suite = read(both, keep_unpaired=True)
    assert {case.name: case.actual.tensor for case in suite.cases} == {
        "c[tensor=x]": tensor_id(VALUES),
        "c[tensor=y]": tensor_id(VALUES + 1),
    }
    assert {case.name: case.status for case in suite.unpaired} == {
        "c[tensor=bent]": "error",
        "c[tensor=lost]": "error",
        "c[tensor=extra]": "error",
    }
    with pytest.raises(InputError, match="'lost' is missing from the actual file"):
        read(both)


def test_a_name_picks_one_tensor(read):
    (case,) = read('actual = {file = "a.npz", name = "y"}\nexpected = {file = "e.npz", name = "lost"}').cases
    assert (case.name, case.actual.tensor) == ("c", tensor_id(VALUES + 1))
    with pytest.raises(InputError, match=r"cases\[0\].inputs.x.file: .*pick one by name"):
        read('op = "exp"\ninputs.x.file = "a.npz"\nactual.file = "x.csv"')


def test_text_takes_the_cases_dtype_but_a_reference_keeps_its_digits(read):
    (case,) = read('dtype = "float16"\nactual.file = "x.csv"\nexpected.file = "x.csv"').cases
    assert case.actual.tensor == tensor_id(VALUES.astype(np.float16))
    assert case.expected.tensor == tensor_id(VALUES)
    with pytest.raises(InputError, match="text, which has no dtype"):
        read('op = "exp"\ninputs.x.file = "x.csv"\nactual.file = "x.csv"')
