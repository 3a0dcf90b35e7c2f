"""Load machine code into this process, from the disk cache where it can be found."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from analognn.kernels.backends import disk_cache

ENTRY = "analognn_entry"
_NUMBA_SETTINGS = "CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE"
_loaded: dict[str, tuple[int, Any]] = {}  # each address, and the engine that owns its memory
_lock = threading.RLock()


@functools.cache
def _processor() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list those of Apple's processors, whose name implies them
        features = ""
    return llvm.get_host_cpu_name(), features


def target_machine() -> Any:
    name, features = _processor()
    triple = llvm.get_process_triple()
    # The relocation model that Numba also uses, and that LLVM's loader is known to handle.
    reloc = "static" if triple.startswith("x86") else "default"
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=3, reloc=reloc, codemodel="jitdefault", jit=True)


@functools.cache
def _fingerprint() -> str:
    """All that machine code depends on besides its source: the processor, the compilers and this package."""
    own = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
    numba = metadata.version("numba"), *(os.environ.get(f"NUMBA_{name}", "") for name in _NUMBA_SETTINGS)
    return disk_cache.digest(llvm.get_process_triple(), *_processor(), llvmlite.__version__, *numba, *own)


def address_of(source: str, build: Callable[[], bytes]) -> int:
    """The address of the function that `build` compiles from `source`."""
    with _lock:
        if source not in _loaded:
            name = disk_cache.digest(_fingerprint(), source)
            code = disk_cache.read(name)
            if code is None:
                code = build()
                disk_cache.write(name, code)
            context = llvm.create_context()
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), target_machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            if not (address := engine.get_function_address(ENTRY)):
                raise RuntimeError("the compiled loop has no entry point")
            _loaded[source] = address, engine
        return _loaded[source][0]
