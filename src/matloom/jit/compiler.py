"""From LLVM IR to assembly for any processor, or to loaded machine code for this one."""

import re
from functools import cache as memoized
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from matloom.jit import cache
from matloom.jit.guard import guarded

HOST_TRIPLE: str = llvm.get_process_triple()

# Kernels spell out their own vectors and unrolling, so LLVM's usual pipeline adds nothing but five times the wait.
_PASSES = ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "aggressive_dce", "simplify_cfg")


class Machine(NamedTuple):
    """A processor as LLVM names it. `tuning` steers scheduling only, and enables no instruction."""

    triple: str
    cpu: str = ""
    features: str = ""
    tuning: str = ""


@memoized
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def _target_machine(machine: Machine, jit: bool) -> Any:
    _initialize()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, codemodel="jitdefault" if jit else "small", jit=jit
    )


# An engine keeps its own for good, and one that has compiled is large: so one of these does all the compiling.
_compiling_machine = memoized(_target_machine)


def _optimized(text: str, machine: Machine, target_machine: Any) -> Any:
    tuning = f'"tune-cpu"="{machine.tuning}"' if machine.tuning else ""
    # Without builtins no loop turns into a call to the C library.
    attributes = f'nounwind "no-builtins" "min-legal-vector-width"="512" {tuning}'
    module = llvm.parse_assembly(f"{text}\nattributes #0 = {{ {attributes} }}")
    module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(target_machine, llvm.create_pipeline_tuning_options()))
    return module


@guarded
def assembly(text: str, machine: Machine) -> str:
    target_machine = _target_machine(machine, jit=False)
    listing = target_machine.emit_assembly(_optimized(text, machine, target_machine))
    return re.sub(r"[ \t]*(#|//|;) ?(NO_)?APP\n+", "", listing)


@guarded
def load(text: str, machine: Machine, name: str) -> int:
    """Compile a module, or fetch it from the cache, and give the address of its function `name`."""
    key = cache.digest(f"{_PASSES} {llvm.llvm_version_info} {machine}\n{text}".encode()).hex()[:40]
    target_machine = _target_machine(machine, jit=True)
    machine_code = cache.read(key)
    if machine_code is None:
        compiling = _compiling_machine(machine, jit=True)
        machine_code = compiling.emit_object(_optimized(text, machine, compiling))
        cache.write(key, machine_code)
    empty = llvm.parse_assembly("")
    empty.triple = target_machine.triple
    engine = llvm.create_mcjit_compiler(empty, target_machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    address = int(engine.get_function_address(name))
    # Never unloaded: worker threads may still be in this code while the interpreter exits.
    engine.detach()
    if not address:
        raise LookupError(f"the module has no function {name}")
    return address
