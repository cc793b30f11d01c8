import subprocess
import sys

import pytest

from ulpwatch.cases.schema import Kernel
from ulpwatch.errors import InputError

OPENCL = {"backend": "opencl", "source": "", "entry": "f", "args": [], "global": ["(N + 7) // 8", 2]}
CUDA = {"backend": "cuda", "source": "", "entry": "f<4>", "args": [], "grid": "N", "block": [32]}
PYTHON = {"backend": "python", "source": ""}


@pytest.mark.parametrize(
    ("keys", "route"),
    [
        (OPENCL, "opencl"),
        ({**OPENCL, "device": "GPU"}, "opencl-gpu"),
        ({**CUDA, "device": 1}, "cuda"),
        (PYTHON, "python"),
        ({**PYTHON, "framework": "Torch"}, "torch"),
        ({**PYTHON, "framework": "torch", "device": "cuda:1"}, "torch-cuda"),
        ({"backend": "ggml"}, "ggml"),
        ({"backend": "ggml", "device": "CUDA1"}, "ggml-cuda"),
        ({"backend": "ggml", "device": "MTL0"}, "ggml-metal"),
    ],
)
def test_a_kernel_keeps_its_keys_and_knows_its_route(keys, route):
    kernel = Kernel.parse(keys)
    assert kernel.model_dump(exclude_unset=True) == kernel.given() == keys
    assert kernel.route == route


@pytest.mark.parametrize(
    ("keys", "field", "message"),
    [
        ({**OPENCL, "locl": [1, 1]}, "locl", "Did you mean 'local'?"),
        ({"backnd": "c"}, "backnd", "Did you mean 'backend'?"),
        ({**OPENCL, "global": None}, "global", "needs this key"),
        ({**OPENCL, "global": [1.5]}, "global", "expected integers"),
        ({**OPENCL, "local": [8]}, "local", "as many sizes"),
        ({**CUDA, "grid": [1, 1, 1, 1]}, "grid", "1 to 3 sizes"),
        ({**CUDA, "device": "gpu"}, "device", "a GPU's number"),
        ({**PYTHON, "device": "cuda"}, "device", "NumPy runs only"),
        ({"backend": "ggml", "source": ""}, "source", "does not take this key"),
        ({"backend": "ggml", "quantize": "q40"}, "quantize", "Did you mean 'q4_0'?"),
        ({"backend": "command", "command": "cp {a} {out}"}, "command", "no shell"),
        ({"backend": "command", "command": ["cp", "{a"]}, "command[1]", "for a brace"),
    ],
)
def test_a_bad_key_is_named(keys, field, message):
    with pytest.raises(InputError) as raised:
        Kernel.parse(keys)
    assert raised.value.field == field
    assert message in raised.value.message


def test_launch_sizes_are_evaluated():
    assert Kernel.parse(OPENCL).launch_sizes({"N": 9}) == {"global": [2, 2]}
    assert Kernel.parse(CUDA).launch_sizes({"N": 9}) == {"grid": [9], "block": [32]}


@pytest.mark.parametrize("names", [{}, {"N": -1}, {"N": 2**32}])
def test_a_bad_launch_size_is_refused(names):
    with pytest.raises(InputError, match=r"^grid: "):
        Kernel.parse(CUDA).launch_sizes(names)


def test_validation_imports_no_backends_package():
    kernels = [OPENCL, CUDA, {**PYTHON, "framework": "torch"}, {"backend": "ggml", "quantize": "q4_0"}]
    program = f"""import sys
from ulpwatch.cases.schema import Kernel
[Kernel.parse(keys).route for keys in {kernels}]
print(sys.modules.keys() & {{"cuda", "ggml", "gguf", "pyopencl", "torch"}})"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
