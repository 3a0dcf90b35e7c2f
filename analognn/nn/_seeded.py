"""Randomness that is drawn once and belongs in the checkpoint."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from analognn import _settings
from analognn._torch_private import version
from analognn.kernels import derive, stream_id

_LARGEST = 2**63 - 1
_seen = WeakIdKeyDictionary()  # each buffer's version and seed


class Seeded(nn.Module):
    """A module with a saved seed. Each spliced copy mixes its own place in, so that no two share a draw."""

    saved_seed: Tensor

    def _start_seed(self, seed: int | None) -> None:
        if seed is None:
            seed = int(torch.randint(_LARGEST, (), device="cpu"))
        _settings.whole(0, _LARGEST)(f"{type(self).__name__}'s seed", seed)
        # Its bytes as floats, which survive bfloat16. Weight averaging would change an integer buffer.
        self.register_buffer("saved_seed", _as_bytes(int(seed)))

    def on_splice(self, name: str) -> None:
        self.saved_seed.copy_(_as_bytes(self._key(name)))

    def _key(self, purpose: str) -> int:
        return derive(_read(self.saved_seed), stream_id(purpose))


def _read(saved: Tensor) -> int:
    """Reading makes the host wait for a GPU, so there it is repeated only after a write."""
    count = -1 if saved.is_cpu else version(saved)
    if count >= 0 and saved in _seen and _seen[saved][0] == count:
        return _seen[saved][1]
    seed = int.from_bytes(bytes(map(round, saved.tolist())), "little")
    if count >= 0:
        _seen[saved] = count, seed
    return seed


def _as_bytes(seed: int) -> Tensor:
    return torch.tensor(list(seed.to_bytes(8, "little")), dtype=torch.float32)
