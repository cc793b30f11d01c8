import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from ulpwatch.client.history_csv import history_csv


@given(st.text(st.sampled_from("=+-@ \t\r\n\"',;a1é"), min_size=1))
def test_no_text_runs_as_a_formula_or_leaves_its_cell(text):
    item = {"commit": text, "stats": {"mean_signed": -1e-7}, "changed": [], "flaky": False, "results": []}
    item |= {"drift": None, "acknowledgement": {"note": text}}
    written = history_csv({"case": text, "device": text, "items": [item]})
    (row,) = csv.DictReader(io.StringIO(written, newline=""))
    assert row["mean_signed"] == "-1e-07"
    for column in ("case", "device", "commit", "note"):
        assert row[column] in (text, f"'{text}")
        assert not row[column].lstrip().startswith(tuple("=+-@"))
