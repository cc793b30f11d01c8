"""Which of a project's files a suite sends, and which paths are refused."""

import pytest
import tomli_w

from tests.kernels import add_case
from tests.projects import C, sent, write_project
from ulpwatch.cases.projects import collecting
from ulpwatch.cases.schema import Case
from ulpwatch.cases.suite import read_suite
from ulpwatch.errors import InputError


def test_only_what_the_sources_include_is_sent(tmp_path):
    files = {
        "src/a.c": '#include <stdio.h>\r\n  #  include "near.h"\n#if ARM\n#include <lib/arm.h>\n#endif\n',
        "src/b.S": '.incbin "table.bin"',
        "src/near.h": '#include "../shared/far.h"\n#include "near.h"',
        "shared/far.h": b"// caf\xe9",
        "inc/lib/arm.h": '#if __has_include("optional.h")\n#endif',
        "inc/lib/optional.h": "",
        "inc/table.bin": b"\0\xff",
    }
    unused = {"inc/unused.h": "", "inc/.env": "SECRET=1", "src/stdio.h": ""}
    assert sent(write_project(tmp_path, files | unused, sources="src/[ab].*", include="inc")) == sorted(files)


def test_cases_share_a_search_only_if_their_keys_are_the_same(tmp_path, monkeypatch):
    suite = write_project(tmp_path, {"a.c": "#include <k.h>", "one/k.h": "", "two/k.h": ""})
    keys = [{"include": ["one"]}, {"include": ["one"], "entry": "other"}, {"flags": "-Itwo"}, {}]
    cases = [add_case(str(n), kernel={**C, "file": "a.c", **each}) for n, each in enumerate(keys)]
    suite.write_text(tomli_w.dumps({"cases": cases}))
    searches, collect = [], collecting.Project.collect
    monkeypatch.setattr(collecting.Project, "collect", lambda *given: searches.append(collect(*given)))
    kernels = [case.kernel.given() for case in read_suite(suite).cases]
    paths = [[file["path"] for file in kernel.get("files", [])] for kernel in kernels]
    assert (paths, len(searches)) == ([["one/k.h"], ["one/k.h"], ["two/k.h"], []], 3)
    assert [kernel["entry"] for kernel in kernels] == ["add", "other", "add", "add"]


def test_an_include_of_a_macro_sends_the_headers_that_it_could_mean(tmp_path):
    files = {"a.c": "#include CONFIG", "near.h": "", "inc/deep/config.hpp": ""}
    suite = write_project(tmp_path, files | {"inc/notes.txt": ""}, sources=["a.c"], include=["inc"])
    assert sent(suite) == sorted(files)


@pytest.mark.parametrize(
    "keys",
    [{"flags": "-O3 -Iinc"}, {"flags": ["-isystem", "inc"]}, {"env": {"CPATH": "inc:/usr/include"}}],
)
def test_a_relative_folder_for_headers_counts_as_include(tmp_path, keys):
    suite = write_project(tmp_path, {"inc/a.h": ""}, source="#include \\\n<a.h>", **keys)
    assert (sent(suite), read_suite(suite).cases[0].kernel.given()["include"]) == (["inc/a.h"], ["inc"])


@pytest.mark.parametrize(
    "keys",
    [
        {"source": "import importlib\nimportlib.import_module('team.ops')", "include": ["src"]},
        {"source": "import team.ops", "include": ["src/team"]},
        {"file": "src/team/ops.py"},
    ],
)
def test_a_package_is_sent_however_the_kernel_leads_to_it(tmp_path, keys):
    files = {"src/team/__init__.py": "", "src/team/ops.py": "import team"}
    suite = write_project(tmp_path, files, backend="python", **keys)
    (tmp_path / "src/team/loop").symlink_to("..")
    assert sent(suite) == sorted(files)
    assert "src" in read_suite(suite).cases[0].kernel.given()["include"]


@pytest.mark.parametrize("rest", [b"", b"\2\1", b"\2\1" + b"\0" * 99, b"\1\2" + b"\xff" * 99, b"\7" * 99])
def test_a_damaged_library_is_sent_for_the_loader_to_refuse(tmp_path, rest):
    assert sent(write_project(tmp_path, {"k.so": b"\x7fELF" + rest}, library="k.so")) == ["k.so"]


def test_a_source_that_needs_no_other_file_stays_as_it_is(tmp_path):
    suite = write_project(tmp_path, {"k.c": "#include <math.h>", "math.h": ""}, file="k.c")
    assert read_suite(suite).cases[0].kernel.given() == {**C, "source": "#include <math.h>"}


def test_python_sends_the_modules_and_packages_that_it_imports(tmp_path):
    files = {
        "kernels/helper.py": "from space.inner import leaf",
        "src/space/inner/leaf.py": "from . import twig",
        "src/space/inner/twig.py": "",
        "src/team/__init__.py": "",
        "src/team/data/table.npy": b"\0",
        "src/team/old.py": "print 'not Python 3'",
        "src/fast.cpython-311-x86_64-linux-gnu.so": b"\0",
    }
    unused = ["src/team/.env", "src/team/__pycache__/x.pyc", "src/space/other.py", "kernels/torch.py"]
    main = {"kernels/flash.py": "import flash, helper, torch\ndef kernel():\n  import team.ops, fast"}
    kernel = {"backend": "python", "file": "kernels/flash.py", "include": ["src"]}
    assert sent(write_project(tmp_path, files | main | dict.fromkeys(unused, ""), **kernel)) == sorted(files)


def test_a_suite_reaches_its_repository_and_no_further(tmp_path):
    repository = tmp_path / "repository"
    suite = write_project(repository, {"src/a.c": ""}, "tests/suite.toml", sources=["../src/a.c"])
    with pytest.raises(InputError, match=r"sources\[0\].*outside the suite's folder"):
        read_suite(suite)
    (repository / ".git").mkdir()
    assert sent(suite) == ["src/a.c"]


@pytest.mark.parametrize(
    "kernel",
    [
        {"sources": ["../secret.c"]},
        {"sources": ["../*.c"]},
        {"sources": ["link.c"]},
        {"library": "{outside}/secret.c"},
        {"libraries": ["up/secret.c"]},
        {"source": "", "include": [".."]},
        {"source": "", "include": ["up"]},
        {"source": "", "files": ["../secret.c"]},
        {"source": '#include "../secret.c"'},
        {"backend": "python", "source": "import team"},
    ],
)
def test_nothing_outside_is_sent(tmp_path, kernel):
    kernel = {key: x.format(outside=tmp_path) if key == "library" else x for key, x in kernel.items()}
    (tmp_path / "secret.c").write_text("secret")
    suite = write_project(tmp_path / "project", {"team/__init__.py": ""}, **kernel)
    for link, target in {"link.c": "secret.c", "team/key": "secret.c", "up": "."}.items():
        (suite.parent / link).symlink_to(tmp_path / target)
    with pytest.raises(InputError, match="is outside the suite's folder"):
        read_suite(suite)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ({}, "source: the c backend needs this key, or `sources`"),
        ({"sources": ["gone.c"]}, r"sources\[0\]: there is no file"),
        ({"sources": ["*.cpp"]}, "no file matches"),
        ({"sources": ["inc"]}, "is not a file"),
        ({"sources": ["inc/a.h"]}, "expected a file that ends in .c"),
        ({"sources": [3]}, "expected a path"),
        ({"sources": ["a.c"], "include": ["gone"]}, "there is no folder"),
        ({"sources": ["a.c"], "libraries": ["-lm"]}, "a name such as 'openblas'"),
        ({"sources": ["a.c"], "flags": "-O3 -I gone"}, "flags: there is no folder"),
        ({"source": "", "flags": "-Linc -lk"}, "name its file in `libraries`"),
        ({"backend": "python", "source": "import vendor", "include": ["inc"]}, "no import leads to"),
        ({"sources": ["a.c"], "flags": ["-Lbuild", "-lk"]}, "name its file in `libraries`"),
        ({"library": "libopenblas.so"}, "library: there is no file"),
        ({"library": "a.c", "flags": ["-O3"]}, "already built"),
        ({"library": "a.c", "libraries": ["m"]}, "only the paths of shared objects"),
        (
            {"backend": "python", "source": "", "sources": ["a.c"]},
            "the python backend does not take this key",
        ),
        ({"backend": "ggml", "include": ["inc"]}, "the ggml backend does not take this key"),
        ({"source": "", "env": {"A=B": "1"}}, "env"),
        ({"source": "", "env": {"A": True}}, "expected an integer, or up to 1,000 characters"),
    ],
)
def test_a_mistake_is_named(tmp_path, kernel, words):
    with pytest.raises(InputError, match=words):
        read_suite(write_project(tmp_path, {"a.c": "", "inc/a.h": "", "inc/libk.a": ""}, **kernel))


@pytest.mark.parametrize(("limit", "words"), [("FILES", "over 2 files"), ("BYTES", "files pass 2 bytes")])
def test_a_project_has_limits(tmp_path, monkeypatch, limit, words):
    monkeypatch.setattr(collecting, f"MAX_PROJECT_{limit}", 2)
    with pytest.raises(InputError, match=words):
        read_suite(write_project(tmp_path, {f"{x}.c": x for x in "abc"}, sources=["*.c"]))


def listed(*paths):
    return {"files": [{"path": path, "tensor": "0" * 64} for path in paths]}


@pytest.mark.parametrize(
    "keys",
    [
        *map(listed, ["../a", "/a", "a/../../b", "a//b", ".", "", "a\nb", "x" * 256, "a/" * 24 + "b", 7]),
        listed("a", "a"),
        listed("a", "a/b"),
        listed("a") | {"include": ["a/b"]},
        listed("a/b") | {"source_path": "a"},
        {"files": [{"path": "a", "tensor": "../token"}]},
        {"files": ["a"]},
        {"sources": ["/etc/a.c"]},
        {"sources": ["absent.c"]},
        {"include": [".."]},
        {"libraries": ["/usr/lib/libm.so"]},
        {"source_path": "../a.c"},
    ],
)
def test_a_posted_case_cannot_name_a_path_outside_its_files(keys):
    with pytest.raises(InputError, match=rf"kernel\.(files|{next(iter(keys))})"):
        Case.parse(add_case(kernel={**C, "source": "", **keys}))
