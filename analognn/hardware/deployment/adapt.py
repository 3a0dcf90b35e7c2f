"""`adapt`: trying remedies on a chip, and keeping those that bring the model's output closer to the digital one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from analognn.graph import GraphError, Network
from analognn.graph.introspect import needs_whole_model, planner_of, warn
from analognn.hardware.adaptation import LEFT_OUT
from analognn.hardware.deployment.channels import CENTRE, OUTLIERS, ROTATE, SCALE
from analognn.hardware.deployment.output_gains import GAINS
from analognn.hardware.deployment.patch_means import PATCHES
from analognn.hardware.deployment.range_search import RANGES
from analognn.hardware.deployment.report import AdaptReport, RemedyTrial
from analognn.hardware.deployment.trials import Scored, Trials
from analognn.hardware.targets import SavedChips, chip_layers, chip_names, conversions_of

# The share by which a remedy must lower the divergence. Those that take digital work must earn it.
_MARGINS = {OUTLIERS: 0.1, ROTATE: 0.03}
_MARGIN = 0.01
_NEGLIGIBLE = 1e-5  # a divergence that is only rounding


def adapt(
    net: nn.Module, batches: Iterable[Any], *, metric: Callable[[Any], Any] | None = None, progress: bool = True
) -> AdaptReport:
    """Fit a trained model to its chip as that is now, at its present seed and age, without training.

    It calibrates the ranges, and then tries digital corrections round each layer: scaling, centring and rotating the
    inputs, keeping 1% of their channels digital, other ranges, and a gain and an offset for each output. It keeps each
    only if the network's output is closer to the digital model's with it, on batches that it did not fit.

    The corrections replace those of an earlier call, and are saved in the `state_dict` under "analog.". The model, its
    weights and the chip's settings stay as they are, and training can go on. If it fails, nothing changes.

    Args:
        net: A converted network, or a module that contains one.
        batches: Typical inputs without labels, as for `calibrate`. About 2,000 tokens or 200 images are enough. They
            are read once. Positions that an `attention_mask` or a `key_padding_mask` marks as padding are ignored.
        metric: Judges the remedies in place of the divergence. It is a function from the network to one number, where
            higher is better, and runs about ten times, in evaluation mode and without gradients.
        progress: Whether to show a progress bar.

    Returns:
        An `AdaptReport`, which prints as a table. It has the divergence or the metric with calibration alone and at the
        end, and a row for each remedy that was tried.

    Raises:
        TypeError: `batches` is a single batch, a batch does not fit the model, or `metric` does not give one number.
        ValueError: There are no batches or no converted layers, or the model's output cannot be compared.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), 5 + torch.randn(256, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> report = ann.hardware.adapt(net, x.split(64), progress=False)
        >>> report.after < report.before / 2
        True
    """
    from analognn._progress import tqdm

    conversions = conversions_of(net, "adapt")
    if metric is not None and not callable(metric):
        raise TypeError(f"metric is {metric!r}. Give a function from the network to one number, higher for better.")
    if any(one.layers for one in conversions) and not chip_layers(conversions):
        raise GraphError(f"adapt cannot reach this {chip_names(conversions)}: its layers must subclass ChipLayer.")
    if any(planner_of(one).sharding for one in net.modules() if isinstance(one, Network)):
        raise needs_whole_model("adapt")
    saved = SavedChips(net, "adapt")
    if (row := conversions[0].state.row) is not None and row.is_open:
        row.afterwards.callback(saved.restore)
    try:
        # What is kept must also serve training, so it is made outside any inference mode.
        with torch.inference_mode(False), tqdm(desc="adapt", unit="trial", leave=False, disable=not progress) as bar:
            return _choose(Trials(net, batches, metric, bar))
    except BaseException:
        saved.restore()
        raise


def _choose(trials: Trials) -> AdaptReport:
    before, rows = trials.calibrated, list[RemedyTrial]()

    def judged(name: str, without: Scored, with_it: Scored) -> Scored:
        kept = trials.is_better(with_it, without, _MARGINS.get(name, _MARGIN))
        rows.append(RemedyTrial(name, trials.shown(without), trials.shown(with_it), kept))
        return with_it if kept else without

    best = before
    if trials.metric is not None or before.score > _NEGLIGIBLE:
        # The remedies for the inputs help each other, so all are put on, and then each is taken off in turn.
        inputs = [name for name in (OUTLIERS, ROTATE, CENTRE, SCALE) if name in trials.possible]
        trials.expect(len(trials.possible) + 3)
        best = trials.run(*inputs)
        # Where drift has left the outputs far too weak, nothing else can be judged until they have their gains.
        if trials.is_better(with_gains := trials.run(*inputs, GAINS), best, 0.5):
            best = with_gains
        for name in inputs:
            best = judged(name, trials.run(*best.remedies - {name}), best)
        for name in (one for one in (RANGES, PATCHES, GAINS) if one in trials.possible):
            best = judged(name, trials.run(*best.remedies - {name}), trials.run(*best.remedies, name))
        if not trials.is_better(best, before, 0.0):
            best, rows = before, [row._replace(kept=False) for row in rows]
    trials.put_on(best)
    if trials.sample.is_judged_on_fitted:
        warn(
            "adapt got one sample, so it has judged its remedies on what it fitted them to, and its report may flatter "
            "them. Pass at least two batches, or a batch of several samples."
        )
    networks = [module for module in trials.net.modules() if isinstance(module, Network)]
    for network in networks:
        planner_of(network).edit_list.said.discard(LEFT_OUT)
    share = networks[0].summary().analog_share if len(networks) == 1 else None
    return AdaptReport(trials.measure, trials.shown(before), trials.shown(best), tuple(rows), share)
