"""What a run records of its curves and its own layers, for TensorBoard and for its report."""

from __future__ import annotations

import json
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from analognn import analysis, graph
from analognn.analysis.isolation import untouched
from analognn.experiment import loop, storage
from analognn.experiment.trainer import ANALYSE, Trainer

_BATCH = 64  # test images for the layer table and the histograms
_PIXELS = _BATCH * 32 * 32  # fewer images if they are large, since every signal is kept
_EXPLAINED = 8  # for the record of one step
_RANKED = 128, 2000  # the fewest and the most for the sensitivity
_RANKING_SHARE = 0.2  # of the images that were trained on
_QUIET_SECONDS = 10.0  # the record of a step is not written more often, but for the last
_SCALARS = {
    "train_loss": "train/loss",
    "train_accuracy": "train/accuracy",
    "test_loss": "test/loss",
    "test_accuracy": "test/accuracy",
    "lr": "train/lr",
}


class Inspector:
    """Logs each epoch's curves and, if the experiment asks for an analysis, what happens in the layers.

    It looks at the network as it is tested: in evaluation mode, on test images. That changes nothing.
    """

    def __init__(self, trainer: Trainer, folder: Path, writer: SummaryWriter) -> None:
        self._trainer, self._folder, self._writer = trainer, folder, writer
        self._net: graph.Network | None = None  # stays None without an analysis, and becomes it after a failure
        if not trainer.experiment.analysis:
            return
        count = min(max(_PIXELS // math.prod(trainer.data.shape[1:]), 2), _BATCH)
        self._x, labels = (t.to(trainer.team.device) for t in trainer.data.test.subset(count)[:])
        self._loss = lambda logits: F.cross_entropy(logits, labels[: len(logits)])
        self._saved_at = -math.inf
        with self._guarded():
            net = trainer.net
            self._net = net if isinstance(net, graph.Network) else graph.record(net, self._x[:_EXPLAINED])
            if not trainer.history:
                analysis.write_tensorboard(self._net, folder)

    def epoch(self) -> None:
        row = self._trainer.history[-1]
        for key, tag in _SCALARS.items():
            self._writer.add_scalar(tag, row[key], row["epoch"])
        if self._net is not None:
            with self._guarded(), self._looking(self._net) as net:
                diagnosis = analysis.diagnose(net, self._loss, self._x)
                self._log(diagnosis, len(self._trainer.history))
                if time.monotonic() - self._saved_at > _QUIET_SECONDS:
                    self._save(net, diagnosis, None)
        self._writer.flush()

    def finish(self) -> None:
        if self._net is not None:
            with self._guarded(), self._looking(self._net) as net:
                diagnosis = analysis.diagnose(net, self._loss, self._x)
                self._save(net, diagnosis, self._ranking(net, len(diagnosis.layers)))
        self._writer.flush()

    @contextmanager
    def _looking(self, net: graph.Network) -> Iterator[graph.Network]:
        with untouched(net):
            self._trainer.reseed(ANALYSE)
            yield net.eval()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A model that cannot be looked into can still be trained."""
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            self._net, failure = None, f"The analysis of this run failed: {type(error).__name__}: {error}"
            warnings.warn(f"{failure} Training goes on. Set analysis = false to do without.", stacklevel=1)
            self._write({"failure": failure})

    def _log(self, diagnosis: analysis.Diagnosis, epoch: int) -> None:
        scalars = {f"snr_db/{site}": value for site, value in diagnosis.snr_db.items()}
        scalars |= {f"clipped/{effect}": share for effect, share in diagnosis.clipped.items()}
        for row in diagnosis.layers:
            figures = {"effective_bits": row.effective_bits, "gradient_cosine": row.gradient_cosine}
            scalars |= {f"{name}/{row.layer}": value for name, value in figures.items() if value is not None}
        for tag, value in scalars.items():
            if math.isfinite(value):
                self._writer.add_scalar(tag, value, epoch)
        tensors: dict[str, Tensor] = {f"signals/{site}": y for site, y in diagnosis.outputs.items()}
        tensors |= {f"weights/{name}": weight for name, weight in self._trainer.net.named_parameters() if weight.ndim}
        for tag, tensor in tensors.items():
            values = tensor.detach().flatten().float()
            if len(values := values[values.isfinite()]):
                self._writer.add_histogram(tag, values, epoch, bins=64)

    def _ranking(self, net: graph.Network, layers: int) -> dict[str, Any] | None:
        if not graph.converted_layers(net):
            return None
        trainer, (fewest, most) = self._trainer, _RANKED
        affordable = _RANKING_SHARE * len(trainer.data.train) * len(trainer.history) / (2 * layers + 2)
        images = trainer.data.test.subset(min(max(int(affordable), fewest), most))
        metric = partial(loop.evaluate, split=images, batch_size=trainer.settings.batch_size)
        return analysis.sensitivity(net, metric, progress=False).to_dict() | {"images": len(images)}

    def _save(self, net: graph.Network, diagnosis: analysis.Diagnosis, ranking: dict[str, Any] | None) -> None:
        step = analysis.explain(net, self._loss, self._x[:_EXPLAINED]).to_dict()
        self._write({"layers": diagnosis.to_dict(), "ranking": ranking, "step": step})
        self._saved_at = time.monotonic()

    def _write(self, parts: dict[str, Any]) -> None:
        content = {"format": storage.ANALYSIS_FORMAT, "epoch": len(self._trainer.history)} | parts
        storage.write(self._folder / storage.ANALYSIS, json.dumps(content, allow_nan=False).encode())
