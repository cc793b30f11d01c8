import numpy as np
import pytest

from tests.unit.tensors.samples import WRITERS, npz
from ulpwatch.tensors.identity import tensor_id

VALUES = np.random.default_rng(3).normal(size=(3, 4)).astype(np.float32)


def upload(server, content, **query):
    return server.api.post("/tensors", params={"project": "uploads", **query}, content=content)


def described(tensor):
    return {"id": tensor_id(tensor), "dtype": tensor.dtype.name, "shape": list(tensor.shape)}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_has_the_same_id(server, name):
    response = upload(server, WRITERS[name](VALUES), dtype="float32", shape="3,4")
    assert (response.status_code, response.json()) == (201, described(VALUES))


def test_many_tensors_are_listed_by_name(server):
    tensors = {"a": VALUES + 1, "b": np.arange(3)}
    listed = upload(server, npz(**tensors)).json()["tensors"]
    assert listed == [{"name": name, **described(tensor)} for name, tensor in tensors.items()]
    assert all(server.api.head(f"/tensors/{x['id']}?project=uploads").is_success for x in listed)
    assert upload(server, npz(**tensors), name="b").json() == described(tensors["b"])


def test_lines_of_numbers_as_long_as_their_raw_bytes_are_text_unless_called_raw(server):
    content, query = b"1.0,2.0\n", {"dtype": "float32", "shape": "2"}
    assert upload(server, content, **query).json() == described(np.float32([1, 2]))
    assert upload(server, content, **query, format="raw").json() == described(np.frombuffer(content, "<f4"))
    assert upload(server, content, **query, format="text").json() == described(np.float32([1, 2]))


@pytest.mark.parametrize(
    ("content", "query", "text"),
    [
        (b"1,2\n3,x\n", {}, "line 2: 'x' is not a number"),
        (npz(a=VALUES)[:-30], {}, "truncated or damaged"),
        (npz(a=VALUES + 9, b=np.array([{}], object)), {}, "pickled"),
        (npz(a=VALUES + 9), {"name": "\1"}, "unknown tensor"),
        (b"", {"format": "text"}, "no line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_and_nothing_kept(server, content, query, text):
    response = upload(server, content, **query)
    assert response.status_code == 422
    assert text in response.json()["detail"]
    assert server.api.head(f"/tensors/{tensor_id(VALUES + 9)}?project=uploads").status_code == 404
