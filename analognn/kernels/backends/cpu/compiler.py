"""From Python source, through Numba, to an object file that needs nothing but the C maths library."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba

from analognn.kernels.backends.cpu import intrinsics
from analognn.kernels.backends.cpu.block_squares import block_squares
from analognn.kernels.backends.cpu.digest import block_hashes
from analognn.kernels.backends.cpu.driver import make_driver
from analognn.kernels.backends.cpu.native import ENTRY, target_machine
from analognn.kernels.backends.cpu.row_peaks import make_row_peaks
from analognn.kernels.backends.cpu.same_words import same_words

_MATHS = (*intrinsics.LIBRARY, "sqrt")


def compile_driver(real: str) -> bytes:
    return object_code(make_driver(getattr(numba, real)), 1)


def compile_row_peaks(real: str) -> bytes:
    return object_code(make_row_peaks(getattr(numba, real)), 1)


def compile_same_words() -> bytes:
    return object_code(same_words, 1)


def compile_block_hashes() -> bytes:
    return object_code(block_hashes, 1)


def compile_block_squares() -> bytes:
    return object_code(block_squares, 1)


def compile_body(source: str) -> bytes:
    namespace = {**vars(intrinsics), **intrinsics.FUNCTIONS, "inf": math.inf, "nan": math.nan}
    exec(source, namespace)
    return object_code(namespace["body"], 3)


def object_code(function: Callable[..., Any], arguments: int) -> bytes:
    # No fastmath: it would drop NaN, move ties and make the noise differ from the other back ends'.
    compiled = numba.cfunc(numba.void(*[numba.int64] * arguments), error_model="numpy", _nrt=False)(function)
    context = llvm.create_context()  # its own, since other threads may be using Numba
    module = llvm.parse_assembly(compiled.inspect_llvm(), context)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    machine = target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    for symbol in (*module.functions, *module.global_variables):
        # Loading code with an unknown symbol would abort the process.
        if symbol.is_declaration and not symbol.name.startswith("llvm.") and symbol.name not in _MATHS:
            raise RuntimeError(f"the compiled loop needs {symbol.name}")
    return machine.emit_object(module)
