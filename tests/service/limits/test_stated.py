"""docs/reference/limits.md gives the limits that are in force."""

import re

from tests.server import ROOT
from ulpwatch import limits
from ulpwatch.cases.reported import MAX_PACKED_BYTES, MAX_UNPACKED_BYTES_PER_RUN
from ulpwatch_server.runs.api import MAX_JSON_CONTAINERS, MAX_JSON_VALUES
from ulpwatch_server.web.request_limits import FAILURES_PER_MINUTE, SMALL_BODY_BYTES

# By the start of the row.
ROWS = {
    "values in the JSON": MAX_JSON_VALUES,
    "lists and objects": MAX_JSON_CONTAINERS,
    "any other body": SMALL_BODY_BYTES,
    "wrong tokens": FAILURES_PER_MINUTE,
    "one tensor of": MAX_PACKED_BYTES,
    "all the evidence": MAX_UNPACKED_BYTES_PER_RUN,
}
NAMED_ROWS = {
    "ids in one": "MAX_IDS_ASKED",
    "files of one kernel": "MAX_PROJECT_FILES",
    "bytes in those files": "MAX_PROJECT_BYTES",
    "folders and file": "MAX_PATH_DEPTH",
    "variables in": "MAX_VARIABLES",
    "characters in one": "MAX_VARIABLE_LENGTH",
    "elements that": "MAX_CASE_ELEMENTS",
    "elements in all": "MAX_ELEMENTS_PER_RESULT",
    "dimensions": "MAX_RANK",
    "results in": "MAX_RESULTS_PER_RUN",
    "inputs, outputs": "MAX_TENSORS_PER_RUN",
    "outputs and nodes alone": "MAX_PARTS_PER_RUN",
    "literal `values`": "MAX_LITERAL_VALUES_PER_RUN",
    "characters of a run": "MAX_EXPANDED_LENGTH_PER_RUN",
    "names in a run": "MAX_TESTS_PER_RUN",
    "parents of one": "MAX_COMMITS_LISTED",
    "checks in": "MAX_CHECKS",
    "outputs, nodes": "MAX_PARTS",
    "`repeat`": "MAX_REPEATS",
    "listed": "MAX_LISTED_ELEMENTS",
    "characters in a name": "MAX_NAME_LENGTH",
    "characters in a kernel": "MAX_SOURCE_LENGTH",
    "characters in an expression": "MAX_EXPRESSION_LENGTH",
    "`timeout_s`": "MAX_TIMEOUT_S",
    "seconds to compile": "COMPILE_TIMEOUT_S",
    "depth": "MAX_DEPTH",
    "keys": "MAX_KEYS",
    "`parts` of": "MAX_REPORTED_PARTS",
    "items": "MAX_LIST_ITEMS",
    "bits": "MAX_INTEGER_BITS",
    "tensors in a file": "MAX_TENSORS_PER_FILE",
    "bytes decompressed": "MAX_UNPACKED_BYTES",
    "a .safetensors header": "MAX_DIRECTORY_BYTES",
    "values in a .gguf": "MAX_GGUF_HEADER_VALUES",
    "a text file": "MAX_TEXT_BYTES",
    "lines in a text": "MAX_TEXT_LINES",
    "values in a text": "MAX_TEXT_VALUES",
}
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def test_each_figure_is_its_constant():
    wanted = ROWS | {start: getattr(limits, name) for start, name in NAMED_ROWS.items()}
    rows = re.findall(
        r"^\| (.+) \| ([\d,]+) ?(\w*) \|$", (ROOT / "docs/reference/limits.md").read_text(), re.MULTILINE
    )
    stated = [
        (next(filter(what.startswith, wanted), what), int(figure.replace(",", "")) * UNITS[unit])
        for what, figure, unit in rows
    ]
    assert sorted(stated) == sorted(wanted.items())


def test_each_constant_is_stated():
    assert {name for name in vars(limits) if name.startswith("MAX_")} <= set(NAMED_ROWS.values())
