"""Start a Triton kernel. Everything it needs is an argument, so nothing is copied and nothing waits."""

from __future__ import annotations

import functools
import linecache
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from analognn.kernels.backends import disk_cache
from analognn.kernels.backends.cuda.render import BLOCK, Access, kernel_source
from analognn.kernels.ir.loop import Launch, Loop, Prepare, broadcast_strides, memory_order, row_major_strides
from analognn.kernels.ir.random_bits import halves

# Fused multiply-adds would round differently from the CPU, and the generator's integers are meant to overflow.
OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False, "num_warps": 4}


@functools.lru_cache(maxsize=4096)
def jitted(loop: Loop, access: Access, interpreted: bool) -> Any:
    source, signature = kernel_source(loop, access)
    filename = f"<analognn-triton-{disk_cache.digest(source)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # Triton reads it
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    if interpreted:
        from triton.runtime.interpreter import InterpretedFunction

        return InterpretedFunction(namespace["effects"])
    # Triton would otherwise compile again whenever a key or a setting happened to be 1, or a multiple of 16.
    return triton.jit(namespace["effects"], do_not_specialize=[n for n in signature if n.startswith(("key", "number"))])


def describe(loop: Loop, tensors: Sequence[Tensor]) -> tuple[Access, list[int]]:
    """How the kernel reaches these tensors, and the sizes and strides that it then takes."""
    shape = tensors[0].shape
    streams = [broadcast_strides(tensor, shape) for tensor in tensors[: len(loop.inputs)]]
    streams.append(row_major_strides(shape) if loop.keys else [0] * len(shape))
    sizes: list[int] = []
    axes: list[int] = []
    for axis in memory_order(tensors[0]):
        if axes and all(strides[axis] == strides[axes[-1]] * sizes[-1] for strides in streams):
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
            axes.append(axis)
    in_order = row_major_strides(sizes[::-1])[::-1]
    merged = [[strides[axis] for axis in axes] for strides in streams]
    counts = [*(node not in loop.scalars for node in loop.inputs), loop.keys > 0]
    strided = tuple(counted and strides != in_order for counted, strides in zip(counts, merged, strict=True))
    if not any(strided):
        return Access(0, strided), []
    steps = [step for strides, used in zip(merged, strided, strict=True) if used for step in strides]
    return Access(len(sizes), strided), [*sizes[:-1], *steps]


def build(loop: Loop) -> Prepare:
    kernel_source(loop, Access(0, (False,) * (len(loop.inputs) + 1)))  # raises now if something is unsupported
    as_doubles, as_words = struct.Struct(f"{loop.numbers}d"), struct.Struct(f"{loop.numbers}q")

    def prepare(tensors: Sequence[Tensor]) -> Launch:
        access, geometry = describe(loop, tensors)
        return functools.partial(launch, jitted(loop, access, not tensors[0].is_cuda), geometry)

    def launch(
        kernel: Any, geometry: list[int], tensors: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]
    ) -> None:
        lead = tensors[0]
        count, inputs = lead.numel(), len(loop.inputs)
        # A broadcast operand's gradient is written in full and summed by torch, which, unlike atomics, is repeatable.
        outputs = [t if t.shape == lead.shape else torch.empty_like(lead, dtype=t.dtype) for t in tensors[inputs:]]
        words = as_words.unpack(as_doubles.pack(*numbers))
        arguments = [*words, *(half for key in keys for half in halves(key)), count, *geometry]
        start = kernel[(-(-count // BLOCK),)]
        if lead.is_cuda:
            with torch.cuda.device(lead.device):
                start(*tensors[:inputs], *outputs, *arguments, **OPTIONS)
        else:
            with np.errstate(all="ignore"):
                start(*(tensor.detach() for tensor in (*tensors[:inputs], *outputs)), *arguments)
        for target, full in zip(tensors[inputs:], outputs, strict=True):
            if full is not target:
                target.copy_(full.sum_to_size(target.shape))

    return prepare
