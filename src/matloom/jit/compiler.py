"""From LLVM IR to assembly for any processor, or to loaded machine code for this one."""

import hashlib
import os
import re
import threading
from collections.abc import Callable
from functools import cache as memoized
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import llvmlite.binding as llvm

from matloom.jit import cache

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Kernels spell out their own vectors and unrolling, so LLVM's usual pipeline adds nothing but five times the wait.
_PASSES = ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "aggressive_dce", "simplify_cfg")

# A fork waits for a compile in another thread, so that the child never inherits LLVM halfway through one.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _renew = _lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_renew)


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


def once(make: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`functools.cache`, for what is compiled: threads that ask together get one result."""
    made = memoized(make)

    @memoized
    @wraps(make)
    def locked(*arguments: Any) -> Any:
        with _lock:
            return made(*arguments)

    return locked  # type: ignore[return-value]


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


def assembly(text: str, machine: Machine) -> str:
    with _lock:
        target_machine = _target_machine(machine, jit=False)
        listing = target_machine.emit_assembly(_optimized(text, machine, target_machine))
    return re.sub(r"[ \t]*(#|//|;) ?(NO_)?APP\n+", "", listing)


def load(text: str, machine: Machine, name: str) -> int:
    """Compile a module, or fetch it from the cache, and give the address of its function `name`."""
    key = hashlib.sha256(f"{_PASSES} {llvm.llvm_version_info} {machine}\n{text}".encode()).hexdigest()[:40]
    with _lock:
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
