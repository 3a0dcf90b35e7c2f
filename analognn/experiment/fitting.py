"""Training a classifier in one call."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from analognn import graph
from analognn._progress import tqdm
from analognn._requirements import one_of
from analognn.experiment import loop, start
from analognn.experiment.data.split import Data
from analognn.experiment.errors import ExperimentError
from analognn.experiment.recipe import choice
from analognn.experiment.recipe.coach import Coach, chips_of, has_ranges, is_at_chance
from analognn.graph.introspect import Conversion, planner_of
from analognn.hardware import PulsedCrossbar


def fit(
    net: nn.Module,
    data: Data,
    epochs: int = 10,
    *,
    lr: float | None = None,
    batch_size: int = 128,
    progress: bool = True,
    recipe: str = "auto",
    start_from: nn.Module | Mapping[str, Tensor] | str | os.PathLike[str] | None = None,
    **settings: Any,
) -> list[float]:
    """Train a classifier in place, with Adam, cross-entropy and a learning rate that falls along a cosine.

    A network with a layer on a `PulsedCrossbar` is trained with plain SGD in place of Adam.

    Args:
        net: Any module that gives a score for each class, converted or not. Batches are moved to its device, and it is
            left in training mode.
        data: A data set from `load_data`. Only its training images are used.
        epochs: The number of passes through those images.
        lr: The learning rate before its decay. None is 0.002, which the recipe may raise, or 0.2 for SGD.
        batch_size: The number of images in one step.
        progress: Print the recipe to standard error, and show a progress bar if there is a terminal.
        recipe: "auto" chooses the `settings` that suit the network's chip. "fixed" uses only those that are given.
        start_from: Digital weights to load first: a model, a state dict, a file that holds one, or a run's folder. The
            chip's ranges are then calibrated on training images.
        **settings: Those of the recipe, named as in an experiment file: `digital_epochs`, `distillation`,
            `distillation_temperature`, `logit_scale`, `soft_clamps`, `warmup`, `lr_factor` and `initial_rms`.
            Distillation learns from the weights that the model has when its epochs on the chip begin.

    Returns:
        The mean cross-entropy of each epoch, with the logits scaled as in training.

    Raises:
        ExperimentError: A setting is unknown or out of its limits, or `start_from` does not fit the model.
        RuntimeError: The loss turned NaN or infinite.

    Example:
        >>> data = ann.experiment.load_data("digits")
        >>> model = ann.experiment.build_model("mlp", data.shape, hidden=[32])
        >>> first, second = ann.experiment.fit(model, data, epochs=2, progress=False)
        >>> second < first
        True
    """
    chips = chips_of(net)
    chosen = {}
    if recipe == "auto" and chips:
        is_untrained = start_from is None and _is_fresh(net) and is_at_chance(net.source, data.train, batch_size)
        chosen = choice.choose(chips, epochs, is_untrained=is_untrained, may_raise_rate=lr is None)
    try:
        one_of("auto", "fixed")("recipe", recipe)
        plan = choice.Recipe.from_dict({name: one.value for name, one in chosen.items()} | settings)
        if epochs > 0:
            plan.check_course(epochs, has_start=True)  # the network may hold trained weights already
    except (TypeError, ValueError) as error:
        raise ExperimentError(str(error)) from None
    coach = Coach(net, plan, data.train, epochs, batch_size, has_start=start_from is not None)
    if (plan.digital_epochs or plan.distillation or coach.has_start) and chips and not isinstance(net, graph.Network):
        raise ExperimentError(
            f"A digital start needs the digital model, which this {type(net).__name__} with converted parts does not "
            "have. Convert the whole model, and choose its layers with only=."
        )
    if start_from is not None:
        start.load(coach.model, start.weights(start_from))
        if not epochs:
            coach.calibrate()
    if progress and (used := choice.stated(plan, chosen)):
        tqdm.write(choice.in_words(used), file=sys.stderr)

    is_pulsed = any(isinstance(chip, PulsedCrossbar) for chip in chips)
    lr = (choice.PULSED_LR if is_pulsed else 2e-3) if lr is None else lr
    optimizer = (torch.optim.SGD if is_pulsed else torch.optim.Adam)(net.parameters(), lr=lr)
    rates = coach.rates(0, len(loop.cut(torch.arange(len(data.train)), batch_size)), lr, loop.cosine)
    losses = []
    for epoch in range(epochs):
        if epoch == plan.digital_epochs:
            coach.hand_over()
        order = loop.cut(torch.randperm(len(data.train)), batch_size)
        bar = tqdm(order, desc=f"epoch {epoch + 1}/{epochs}", leave=False, disable=None if progress else True)
        batches = ((*data.train[rows], 1.0) for rows in bar)
        with coach.gradients():
            tally = loop.train_epoch(coach.trainee(epoch), batches, optimizer, rates, objective=coach.objective(epoch))
        losses.append(tally.loss)
    return losses


def _is_fresh(net: nn.Module) -> TypeGuard[graph.Network]:
    """Digital epochs would pass the user's splices and rules by, and outdate their ranges."""
    if not isinstance(net, graph.Network) or has_ranges(net):
        return False
    return all(isinstance(edit, Conversion) for edit in planner_of(net).edit_list.edits)
