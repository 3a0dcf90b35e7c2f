"""Start a Triton kernel. Everything it needs is an argument, so nothing is copied and nothing waits."""

from __future__ import annotations

import functools
import linecache
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from analognn.kernels import context
from analognn.kernels.backends import disk_cache
from analognn.kernels.backends.cuda.render import BLOCK, Access, KernelSource
from analognn.kernels.ir.loop import Launch, Loop, Prepare, broadcast_strides, memory_order, row_major_strides
from analognn.kernels.ir.random_bits import GraphKey, halves

# Fused multiply-adds would round differently from the CPU, and the generator's integers are meant to overflow.
OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False, "num_warps": 4}
_tickets: dict[tuple[torch.device, int], Tensor] = {}


@functools.lru_cache(maxsize=4096)
def jitted(loop: Loop, access: Access, interpreted: bool) -> Any:
    source = (written := KernelSource(loop, access)).text
    filename = f"<analognn-triton-{disk_cache.digest(source)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # Triton reads it
    namespace: dict[str, Any] = {"tl": tl, "add_up": tl.sum, "largest": tl.max, "__name__": __name__}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    if interpreted:
        from triton.runtime.interpreter import InterpretedFunction

        # It cannot call Triton's own jitted functions, but knows the steps that these two are made of.
        namespace["add_up"] = lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine)
        namespace["largest"] = lambda x, axis: tl.reduce(x, axis, tl.standard._elementwise_max)
        return InterpretedFunction(namespace["effects"])
    # Triton would otherwise compile again whenever a size, a key, a setting or an address was 1 or a multiple of 16.
    numbers = [name for name, kind in written.parameters.items() if kind]
    pointers = [name for name, kind in written.parameters.items() if not kind]
    return triton.jit(namespace["effects"], do_not_specialize=numbers, do_not_specialize_on_alignment=pointers)


def describe(loop: Loop, tensors: Sequence[Tensor]) -> tuple[Access, list[int]]:
    """How the kernel reaches these tensors, and the sizes and strides that it then takes."""
    shape, dtypes = tensors[0].shape, tuple(tensor.dtype for tensor in tensors)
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
        return Access(0, strided, dtypes), []
    steps = [step for strides, used in zip(merged, strided, strict=True) if used for step in strides]
    return Access(len(sizes), strided, dtypes), [*sizes[:-1], *steps]


def _ticket(device: torch.device) -> Tensor:
    """A counter at 0, where each reduction also leaves it. Those of one stream run in turn, and so can share one."""
    if context.is_capturing():  # a graph may be replayed on any stream
        return torch.zeros((), dtype=torch.int32, device=device)
    place = device, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else threading.get_ident()
    if place not in _tickets or device.type == "cpu":  # the interpreter can be interrupted half way
        _tickets[place] = torch.zeros((), dtype=torch.int32, device=device)
    return _tickets[place]


def _key_words(key: int, device: torch.device) -> tuple[int, int, int]:
    return *halves(key), key.fresh.data_ptr() if isinstance(key, GraphKey) and key.fresh.device == device else 0


def start(kernel: Any, programs: int, tensors: Sequence[Tensor], arguments: Sequence[int]) -> None:
    """One launch."""
    if tensors[0].is_cuda:
        with torch.cuda.device(tensors[0].device):
            kernel[(programs,)](*tensors, *arguments, **OPTIONS)
    elif not tensors[0].is_meta:
        with np.errstate(all="ignore"):
            kernel[(programs,)](*(tensor.detach() for tensor in tensors), *arguments)


def build(loop: Loop) -> Prepare:
    inputs, reductions = len(loop.inputs), len(loop.reductions())
    plain = Access(0, (False,) * (inputs + 1), (loop.dtype,) * (inputs + len(loop.outputs)))
    KernelSource(loop, plain)  # raises now if something is unsupported
    as_doubles, as_words = struct.Struct(f"{loop.numbers}d"), struct.Struct(f"{loop.numbers}q")

    def prepare(tensors: Sequence[Tensor]) -> Launch:
        access, geometry = describe(loop, tensors)
        return functools.partial(launch, jitted(loop, access, not tensors[0].is_cuda), geometry)

    def launch(
        kernel: Any, geometry: list[int], tensors: Sequence[Tensor], numbers: Sequence[float], keys: Sequence[int]
    ) -> None:
        lead, words = tensors[0], as_words.unpack(as_doubles.pack(*numbers))
        arguments = [*words, *(word for key in keys for word in _key_words(key, lead.device)), lead.numel(), *geometry]
        blocks = -(-lead.numel() // BLOCK)
        if reductions:
            parts = lead.new_empty(reductions * BLOCK, dtype=loop.dtype)
            return start(kernel, min(blocks, BLOCK), [*tensors, parts, _ticket(lead.device)], arguments)
        # A broadcast operand's gradient is written in full and summed by torch, which, unlike atomics, is repeatable.
        outputs = [t if t.shape == lead.shape else torch.empty_like(lead, dtype=t.dtype) for t in tensors[inputs:]]
        start(kernel, blocks, [*tensors[:inputs], *outputs], arguments)
        for target, full in zip(tensors[inputs:], outputs, strict=True):
            if full is not target:
                shape = (1,) * (full.ndim - target.ndim) + target.shape
                axes = [axis for axis, size in enumerate(shape) if size == 1]
                torch.sum(full, axes, keepdim=True, out=target.view(shape))

    return prepare
