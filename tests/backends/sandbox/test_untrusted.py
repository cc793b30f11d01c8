"""The worker trusts neither what a kernel leaves in its folder nor what its process replies."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.sandbox.running import loading_with, outcomes
from tests.kernels import add_case
from ulpwatch.errors import NoVerdictError, UnsupportedError
from ulpwatch.execution.kernels.replies import read_reply
from ulpwatch.sandbox.untrusted_files import MAX_DEPTH, copy_folder, delete_folder, folder_bytes


def on_load(statements):
    case = add_case(flags=["-include", "sys/stat.h"])
    case["kernel"]["source"] += f"__attribute__((constructor)) static void early(void) {{ {statements} }}"
    return case


def test_a_copy_follows_no_link_and_opens_no_fifo(tmp_path):
    source, private = tmp_path / "build", tmp_path / "private"
    (source / "inner").mkdir(parents=True)
    private.mkdir()
    (private / "canary").write_text("canary" * 10**5)
    (source / "inner" / "kernel.so").write_text("code")
    (source / "link").symlink_to(private)
    os.mkfifo(source / "fifo")
    copy_folder(source, copy := tmp_path / "copy")
    assert sorted(path.name for path in copy.iterdir()) == ["inner", "link"]
    assert ((copy / "link").readlink(), (copy / "inner" / "kernel.so").read_text()) == (private, "code")
    assert folder_bytes(source) < 10**5
    delete_folder(source)
    assert (source.exists(), (private / "canary").exists()) == (False, True)


@pytest.mark.parametrize("replacement", ['symlink("{}", "build");', 'mkfifo("build", 0600);', ""])
def test_a_replaced_build_folder_is_the_kernels_error(sandbox, tmp_path, replacement):
    (error,) = outcomes(sandbox, on_load('rename("build", "old");' + replacement.format(tmp_path)))
    assert (error["kind"], "'build'" in error["message"]) == ("crash", True)


def test_a_folder_too_deep_for_python_is_refused_and_deleted(tmp_path):
    (top := tmp_path / "top").mkdir()
    path = top
    for _ in range(1100):
        (path := path / "d").mkdir()
    with pytest.raises(NoVerdictError, match=f"{MAX_DEPTH} folders deep"):
        folder_bytes(top)
    delete_folder(top)
    assert not top.exists()


@pytest.mark.parametrize("sent", ["b'hello\\n'", "b'x' * 2**21"])
def test_a_garbled_or_endless_reply_is_the_kernels_error(sandbox, sent):
    (error,) = outcomes(sandbox, loading_with(f"os.write(int(sys.argv[2]), {sent})"))
    assert (error["kind"], "garbled" in error["message"]) == ("crash", True)


LEAVES = st.none() | st.booleans() | st.floats() | st.sampled_from(["crash", "passed", "a\0", "\ud800"])
KEYS = st.sampled_from(["error", "message", "unsupported", "seconds", "writes_output", "environment"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6)


@given(st.dictionaries(KEYS, VALUES), st.booleans())
def test_any_reply_is_an_error_or_can_be_stored(reply, to_a_launch):
    try:
        read = read_reply(json.dumps(reply).encode(), to_a_launch)
    except (NoVerdictError, UnsupportedError) as error:
        read = str(error)
        assert getattr(error, "kind", "crash") == "crash"  # noqa: PT017
    else:
        assert set(read) == ({"seconds", "writes_output"} if to_a_launch else {"environment"})
    assert b"\\u0000" not in json.dumps(read, allow_nan=False, ensure_ascii=False).encode()
