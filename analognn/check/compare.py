"""One case on the device at hand, against plain torch operations on the CPU."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from analognn.check.cases import Case
from analognn.kernels import use_backend
from analognn.kernels.backends.kernel import failures

DTYPES = torch.float32, torch.bfloat16, torch.float16
# An effect gets the same input on both sides. Only a function that differs in its last bit, before a rounding, can
# move an element further than the type's precision.
STRAY_SHARE = 0.002
# Products are added up in another order, which moves some sums to a converter's next level. That is measured against
# the error that the chip itself makes. Other noise would give 1.4, and an effect that was skipped up to 1.
CHIP_TOLERANCE = {torch.float32: 0.05, torch.bfloat16: 0.25, torch.float16: 0.15}


class Verdict(NamedTuple):
    failure: str | None = None

    def __str__(self) -> str:
        return "ok" if self.failure is None else "FAILED"


def compare(case: Case, device: torch.device, dtype: torch.dtype, is_chip: bool) -> Verdict:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # those about untrained weights. A kernel's failure is in `failures`
        before = len(failures)
        try:
            with use_backend("torch"):
                expected = case(torch.device("cpu"), dtype)
            actual = case(device, dtype)
        except Exception as error:
            return Verdict(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    if failures[before:]:
        return Verdict(failures[before])
    for name, reference in expected.items():
        if name not in actual or (actual[name].shape, actual[name].dtype) != (reference.shape, reference.dtype):
            return Verdict(f"the {name} is missing, or has another shape or type")
        found, reference = actual[name].detach().cpu().double(), reference.detach().double()
        if is_chip and not (off := float((found - reference).norm() / reference.norm())) <= CHIP_TOLERANCE[dtype]:
            return Verdict(f"the {name} is off by {off:.1%} of its size")
        if not is_chip and (share := _stray_share(found, reference, dtype)) > STRAY_SHARE:
            return Verdict(f"{share:.1%} of the {name} is wrong")
    return Verdict()


def _stray_share(found: Tensor, reference: Tensor, dtype: torch.dtype) -> float:
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    return 1 - float(torch.isclose(found, reference, rtol=tolerance, atol=1e-5).double().mean())
