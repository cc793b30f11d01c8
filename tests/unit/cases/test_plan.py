import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels import add_case, plans
from ulpwatch import InputError
from ulpwatch.cases.fields import evaluate
from ulpwatch.cases.schema import route_of
from ulpwatch.execution.result import run_status


def with_kernel(**changes):
    return add_case(kernel={**add_case()["kernel"], **changes})


def with_input(**keys):
    return add_case(inputs={"a": keys, "b": {"shape": [5, 7]}})


def test_a_sweep_names_each_point_by_its_sorted_swept_keys():
    case = add_case(dims={"N": [8], "M": [1, 33], "fixed": 2}, dtype=["float32", "Float16"])
    assert sorted(plan.point.name for plan in plans(case)) == [
        "add[M=1,N=8,dtype=float16]",
        "add[M=1,N=8,dtype=float32]",
        "add[M=33,N=8,dtype=float16]",
        "add[M=33,N=8,dtype=float32]",
    ]
    assert [plan.point.name for plan in plans(add_case())] == ["add"]


def test_params_sweep_and_reach_the_kernel_with_their_defaults():
    kernel = {**add_case()["kernel"], "args": ["causal", "scale", "scale:float64"]}
    inputs = {name: {"shape": [3, 16]} for name in "qkv"}
    swept = plans(
        add_case("att", op="attention", params={"causal": [True, False]}, inputs=inputs, kernel=kernel)
    )
    assert [plan.point.name for plan in swept] == ["att[causal=true]", "att[causal=false]"]
    assert swept[0].calls["kernel"]["arguments"] == [("int32", 1), ("float32", 0.25), ("float64", 0.25)]


def test_a_cpu_reference_does_not_change_where_a_case_runs():
    kernel = {"backend": "python", "source": "", "framework": "torch"}
    case = add_case(op=None, reference=kernel, kernel={**kernel, "device": "cuda"}, output={"shape": [5, 7]})
    assert route_of(plans(case)[0].case) == "torch-cuda"


def test_arguments_take_their_types():
    case = {
        **with_kernel(args=["a", "M", "N:int64", "out.stride0", "a.shape1", "(N + 3) // 4", 2, 0.5]),
        "output": {"row_pad": 3},
    }
    assert plans(case)[0].calls["kernel"]["arguments"] == [
        ("pointer", "a"),
        ("int32", 5),
        ("int64", 7),
        ("int32", 10),
        ("int32", 7),
        ("int32", 2),
        ("int32", 2),
        ("float32", 0.5),
    ]


BAD_CASES = [
    (add_case(op="ad"), "op: unknown op 'ad'. Did you mean 'add'"),
    (add_case(dtype="float33"), "dtype: unknown dtype 'float33'"),
    (add_case(chekcs=[]), "chekcs: unknown key 'chekcs'. Did you mean 'checks'"),
    (add_case(checks=[]), "empty list"),
    (add_case(name=" "), "name: expected one line"),
    (add_case(dims={"M": [], "N": 1}), "nothing would be verified"),
    (add_case(dims={"M": [1, 1], "N": 1}), r"duplicate name 'add\[M=1\]'"),
    (add_case(dims={"M": 1.5, "N": 1}), "dims.M: expected an integer"),
    (add_case(dims={"M": [2, -1], "N": 1}), r"inputs.a.shape: .*negative size \(in add\[M=-1\]\)"),
    (add_case(dims={"M": 10**6, "N": 10**6}), "the limit is 268,435,456"),
    (add_case(dims={name: list(range(1000)) for name in "MNKL"}), "the limit is 20,000"),
    (add_case(dims={"M": 1, "N": 1, "a": 1}), "dims.a: .*has this name too"),
    (add_case(params={"eps": 1}), "params.eps: unknown key"),
    (add_case(timeout_s=0), "timeout_s"),
    (add_case(output={"shape": [7, 5]}), r"output: this add has shape \[5, 7\], not \[7, 5\]"),
    (add_case(output={"strides": [1, 1]}), "output.strides: .*overlap"),
    (add_case(output={"strides": [-7, 1]}), "output.strides"),
    (add_case(output={"alias": "c"}), "output.alias: unknown input 'c'"),
    (add_case(output={"row_pad": 2**40}), "the limit is"),
    (add_case(actual={"values": [1]}), "either a `kernel`"),
    (with_input(shape=["M", "n"]), "unknown name 'n'. Did you mean 'N'"),
    (with_input(shape=["M / 2", 7]), "not allowed"),
    (with_input(shape=[5, 7], init="gauss"), "inputs.a.init: unknown init"),
    (with_input(shape=[7, 5]), "unequal"),
    (with_input(values=[[1, 2], [3]]), "inputs.a.values: the rows have different lengths"),
    (with_input(values=[1.5], dtype="int8"), "1.5 is not a value of int8"),
    (with_input(values=[1, 2], shape=[3]), "do not fill"),
    (with_input(tensor="0" * 64), "inputs.a.tensor: no tensor 0+ has been uploaded"),
    (with_input(file="a.npy"), "only a suite can name a file"),
    (with_kernel(backend="fortran"), "kernel.backend: unknown backend 'fortran'"),
    (with_kernel(args=None), "kernel.args: the c backend needs this key"),
    (with_kernel(args=["a", "output"]), r"kernel.args\[1\]: unknown name 'output'"),
    (with_kernel(args=["M * 1000000000"]), "int32 cannot hold"),
    (with_kernel(args=["M:long"]), "unknown argument type 'long'"),
    ({"name": "two", "actual": {"values": [1, 2]}, "expected": {"values": [1]}}, "shapes must be equal"),
    (with_input(values=[1e39]), "beyond the range of float32"),
    (add_case(checks=[{"rule": "ulp", "max": True}]), "expected a number"),
    (add_case(edge_shapes={"n": 4}), "edge_shapes.n: no shape depends on this dim"),
    (add_case(use_cpu_result=True), "use_cpu_result: this key would have no effect"),
    (add_case(outputs={"amax": {}}), "unknown add output 'amax'"),
    (
        add_case(op=None, inputs={}, reference={"backend": "python", "source": ""}),
        "output.shape: .*must be given",
    ),
    (with_input(shape=[5, 7], init="tosa"), "the dim `data_set`"),
    (with_input(shape=[5, 7], init="NaN", dtype="int8"), "int8 has no values for the pattern nan"),
    (
        {
            "name": "two",
            "dtype": "float16",
            "actual": {"values": [1], "dtype": "int8"},
            "expected": {"values": [1]},
        },
        "no tensor of this case is float16",
    ),
    ({"name": "two", "actual": {"values": [1]}}, "give an `op`"),
]


@pytest.mark.parametrize(("case", "message"), BAD_CASES, ids=[message for _, message in BAD_CASES])
def test_a_bad_case_names_its_fault(case, message):
    with pytest.raises(InputError, match=message):
        plans(case)


@given(st.text("MN0129 +-*/%()._[],", max_size=14))
def test_an_expression_has_pythons_value_or_is_refused(text):
    names = {"M": 33, "N": 47}
    try:
        value = evaluate(text, names)
    except InputError:
        return
    assert value == eval(text.strip(), {"__builtins__": {}}, names)


@pytest.mark.parametrize(
    ("statuses", "status"),
    [
        ("queued", "queued"),
        ("queued failed", "running"),
        ("passed error failed", "failed"),
        ("passed error", "error"),
        ("unchecked unsupported", "error"),
        ("passed unchecked unsupported", "passed"),
        ("failed cancelled", "cancelled"),
    ],
)
def test_a_run_passes_only_if_something_passed_and_nothing_went_wrong(statuses, status):
    assert run_status(dict.fromkeys(statuses.split(), 1)) == status
