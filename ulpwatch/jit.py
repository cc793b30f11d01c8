"""Compiles a function in LLVM's assembly language for this processor."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

_ONE_AT_A_TIME = threading.Lock()


def has_compiler() -> bool:
    # ulpwatch-client comes without llvmlite.
    return find_spec("llvmlite") is not None


def compile_main(assembly: str, argument_types: Sequence[Any], vectorise: bool) -> Callable[..., None]:
    """The function `main`, which runs without the interpreter's lock.

    Code that is already written in vectors needs only a few passes, and not `vectorise`.
    """
    from llvmlite import binding

    with _ONE_AT_A_TIME:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple())
        features = binding.get_host_cpu_features().flatten()
        machine = target.create_target_machine(binding.get_host_cpu_name(), features, opt=2, jit=True)
        module = binding.parse_assembly(assembly)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        builder = binding.create_pass_builder(machine, binding.PipelineTuningOptions(speed_level=2))
        if vectorise:
            passes = builder.getModulePassManager()
        else:
            passes = binding.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        address = engine.get_function_address("main")
    function: Any = ctypes.CFUNCTYPE(None, *argument_types)(address)
    # The code lives as long as its engine.
    function.engine = engine
    return function  # type: ignore[no-any-return]
