"""Deciding, at each call, whether the model's code may be replaced by a recording."""

from __future__ import annotations

from analognn._torch_private import has_global_hooks, has_hooks
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.reads import ModelReads, Obstacle

CHANGES = 8  # after this many, recording again is taken to cost more than it gains


class ReplayCheck:
    """Keeps the guards on what a model's code reads, and searches the code again when one of them fails."""

    def __init__(self, index: ModelIndex) -> None:
        self._index = index
        replacing = [(path, inner) for path, new in index.replacements.items() for inner in new.modules()]
        self._modules = [*index.modules.items(), *replacing]
        self._reads: ModelReads | None = None
        self._restless: Obstacle | None = None
        self.changes = 0  # recordings that were made before the last of them no longer hold

    def obstacle(self, look_again: bool = False) -> Obstacle | None:
        """What keeps the model from being replayed. One that was found in its code stands, unless `look_again`."""
        if has_global_hooks():
            return Obstacle("", "has hooks")
        for path, module in self._modules:
            if has_hooks(module):
                return Obstacle(path, "has hooks")
        if self._restless is not None:
            return self._restless
        if self._reads is not None and not self._reads.hold():
            self.changes += 1
            if self.changes >= CHANGES:
                self._restless = self._reads.first_change()
                return self._restless
            self._reads = None
        if self._reads is None or (look_again and self._reads.obstacle is not None):
            was_refused, self._reads = self._reads is not None, ModelReads(self._index)
            self.changes += was_refused and self._reads.obstacle is None
        return self._reads.obstacle
