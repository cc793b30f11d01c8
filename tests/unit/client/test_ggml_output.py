import csv
import io
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ulpwatch.client.ggml_output import read_ggml_results
from ulpwatch.errors import InputError

SQL_COLUMNS = (
    "test_time, build_commit, backend_name, op_name, op_params, test_mode, supported, passed, error_message, "
    "time_us, flops, bandwidth_gb_s, memory_kb, n_runs, device_description, backend_reg_name"
)
CSV_HEADER = (
    '"backend_name","op_name","op_params","test_mode","supported","error_message","backend_reg_name"\n'
)
LOG = "ggml_cuda_init: found 1 CUDA devices:\n  Device 0: A100, compute capability 8.0, VMM: yes\n"
NOTE = "[MUL_MAT] ERR = 0.250000000 > 0.000500000 "


def case(op="ADD", params="type=f32,ne=[1,1,8,1]", message="", **others):
    usual = {"device": "CUDA0", "mode": "test", "supported": 1, "log": ""}
    return {**usual, "op": op, "params": params, "message": message, **others}


def as_csv(*cases):
    text = CSV_HEADER
    for one in cases:
        cells = [*(str(one[key]) for key in ("device", "op", "params", "mode", "supported", "message")), ""]
        text += one["log"] + ",".join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"
    return text


def as_sql(*cases):
    columns = ",\n".join(f"  {name} TEXT" for name in SQL_COLUMNS.split(", "))
    text = f"CREATE TABLE IF NOT EXISTS test_backend_ops (\n{columns}\n);\n\n"
    for one in cases:
        values = ["2025-07-01T10:00:00Z", "3dbca8f4f"]
        values += [one[key] for key in ("device", "op", "params", "mode", "supported")]
        values += [int(one["supported"] and not one["message"]), one["message"], 0.0, 0.0, 0.0, 0, 0, "", ""]
        listed = ", ".join(f"'{value}'" for value in values)
        text += f"{one['log']}INSERT INTO test_backend_ops ({SQL_COLUMNS}) VALUES ({listed});\n"
    return text


def verdicts(text):
    return [(result.name, result.device, result.status, result.message) for result in read_ggml_results(text)]


either_format = pytest.mark.parametrize("printed", [as_csv, as_sql])
CASES = [
    case(log=LOG),
    case("MUL_MAT", "m=16,n=1", "test failed", log=NOTE),
    case("POOL_2D", "", "not supported", supported=0),
    case(),
]
VERDICTS = [
    ("ADD(type=f32,ne=[1,1,8,1])", "CUDA0", "passed", ""),
    ("MUL_MAT(m=16,n=1)", "CUDA0", "failed", f"test failed: {NOTE.strip()}"),
    ("POOL_2D()", "CUDA0", "unsupported", "not supported"),
    ("ADD(type=f32,ne=[1,1,8,1]) #2", "CUDA0", "passed", ""),
]


@either_format
def test_rows_are_found_among_log_lines_and_behind_a_failures_note(printed):
    assert verdicts(LOG + printed(*CASES)) == VERDICTS


def test_only_sql_has_the_commit_and_the_time():
    assert read_ggml_results(as_sql(case()))[0][-2:] == ("3dbca8f4f", datetime(2025, 7, 1, 10, tzinfo=UTC))
    assert read_ggml_results(as_csv(case()))[0][-2:] == (None, None)
    assert read_ggml_results(as_sql(case()).replace("3dbca8f4f", "unknown"))[0].commit is None


def test_outputs_may_be_joined():
    text = as_csv(case()) + as_sql(case(device="Vulkan0")) + "\ufeff" + as_csv(case(device="Metal"))
    assert verdicts(text) == [(VERDICTS[0][0], name, "passed", "") for name in ("CUDA0", "Vulkan0", "Metal")]


@either_format
@pytest.mark.parametrize("mode", ["support", "perf"])
def test_a_mode_that_compares_nothing_is_never_a_pass(printed, mode):
    with pytest.raises(InputError, match="compare no numbers"):
        read_ggml_results(printed(case(mode=mode)))
    unchecked, checked = verdicts(printed(case(mode=mode)) + printed(case()))
    assert unchecked[::2] == (f"{checked[0]} [{mode}]", "unsupported")
    assert checked == VERDICTS[0]


@either_format
def test_a_case_that_got_no_row_for_want_of_memory_fails(printed):
    lost, following = verdicts(printed(case(log="failed to allocate tensors [CUDA0] ")))
    assert (lost[:3], following) == (("ALLOCATE()", "CUDA0", "failed"), VERDICTS[0])


@either_format
def test_a_declined_case_is_filed_under_the_device_that_was_tested(printed):
    declined = [case(op, supported=0, device=names) for op, names in (("A", "CPU"), ("B", "CUDA0, CPU"))]
    assert {result.device for result in read_ggml_results(printed(*declined, case()))} == {"CUDA0"}


@either_format
def test_a_cut_anywhere_inside_a_row_is_an_error(printed):
    start, whole = printed(case()), printed(case(), CASES[1])
    for end in range(len(start) + 1, len(whole) - 1):
        with pytest.raises(InputError, match=f"^line {len(start.splitlines()) + 1}: "):
            read_ggml_results(whole[:end])
        if end > len(start) + len(NOTE + "INSERT INTO"):
            with pytest.raises(InputError, match=r"^line "):
                read_ggml_results(whole[:end] + start)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "no row of results"),
        (CSV_HEADER, "no row of results"),
        ("  ADD(type=f32): \x1b[1;32mOK\x1b[0m\n", "--output csv"),
        (as_csv(case()).removeprefix(CSV_HEADER), "line 1: this row comes before any header"),
        (as_csv(case()).replace("error_message", "notes"), "line 1: expected one column error_message"),
        (as_csv(case(supported="maybe")), "line 2: unknown value of supported 'maybe'"),
        (as_csv(case(mode="bench")), "line 2: unknown test_mode 'bench'"),
        (as_csv(case(op=" ")), "line 2: expected an op_name"),
        (as_csv(case()) + "ggml.c:9: GGML_ASSERT(n > 0) failed\n", "line 3: test-backend-ops crashed"),
        (as_csv(case(log=NOTE)), "line 2: no failed row follows"),
        (as_sql(case()).replace("INSERT ", "INSERT\xa0"), "line 20: expected a whole INSERT"),
        (as_sql(case()).replace("2025-07-01T", "Tuesday "), "line 20: expected a test_time"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_trusted_is_refused_with_its_line(text, complaint):
    with pytest.raises(InputError, match=complaint):
        read_ggml_results(text)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_spreadsheets_copy_reads_the_same(delimiter):
    header, *rows = csv.reader(io.StringIO(as_csv(case(), *CASES[1:])))
    rows = [[{"1": "TRUE", "0": "FALSE"}.get(cell, cell) for cell in row] for row in rows]
    saved = io.StringIO()
    title = ["Nightly, on the A100", *[""] * 6]
    table = [title, [], [name.upper() for name in header], rows[0], [""] * 7, *rows[1:]]
    csv.writer(saved, delimiter=delimiter).writerows(table)
    assert verdicts("\ufeff" + saved.getvalue()) == VERDICTS
    assert verdicts(saved.getvalue().rstrip("\r\n")) == VERDICTS


def test_a_quoted_title_and_padded_names_change_nothing():
    title = '"Nightly"' + ',""' * 6 + "\n"
    assert verdicts(title + as_csv(*CASES).replace('_name"', '_name "')) == VERDICTS


MESSAGES = st.lists(st.sampled_from(["'", '"', ",", " ", "\n", "', '", "');", "DROP TABLE runs", "é", ";"]))
ANY_CASE = st.builds(
    case,
    op=st.sampled_from(["ADD", "ROPE"]),
    params=st.sampled_from(["", "n=1", "a\tb\x1b", "x" * 294, "x" * 400 + "1", "x" * 400 + "2"]),
    message=st.just("") | MESSAGES.map(lambda parts: f"<{''.join(parts)}>"),
    device=st.sampled_from(["CUDA0", "Vulkan0"]),
    supported=st.integers(0, 1),
    log=st.sampled_from(["", LOG, "warning, slow path "]),
)


@either_format
@given(st.lists(ANY_CASE, min_size=1, max_size=6))
def test_every_case_comes_back_with_its_verdict_and_a_name_of_its_own(printed, cases):
    results = read_ggml_results(printed(*cases))
    for one, result in zip(cases, results, strict=True):
        status = "unsupported" if not one["supported"] else "failed" if one["message"] else "passed"
        assert result[1:5] == (one["device"], one["op"], one["params"], status)
        assert result.message == one["message"] or status == "unsupported"
        assert result.name.isprintable()
        assert len(result.name) <= 300
    assert len({(result.name, result.device) for result in results}) == len(cases)
    assert read_ggml_results(printed(*cases, case()))[:-1] == results
