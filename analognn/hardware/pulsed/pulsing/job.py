"""One step's work for one layer, as the loop and the reference are given it."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from analognn.hardware.pulsed.pulsing.formulas import Formula


class PulsePlan(NamedTuple):
    """An update's settings for one step. The defaults are pulsed SGD, and each later group adds a method."""

    rate: float = 0.0  # at which the gradient is pulsed into the fast array, or without one into the weights
    longest: int = 31  # the most slots of a train
    # Tiki-Taka
    every: int = 0  # samples between two transfers
    transfer_rate: float = 0.0
    # TTv2
    buffered: bool = False
    per_input: bool = False  # whether the transfer rate is multiplied by an array's number of inputs
    averaging: float = 0.0  # the weight of a sample in the running means. With 0, `rate` is taken as it is
    kept: float = 0.0
    # chopping, at random or after every so many readings
    chance: float = 0.0
    period: int = 0
    # AGAD
    tail: float = 0.0  # the weight of a reading in its mean


class Block(NamedTuple):
    """One physical array: a part of the matrix `[outputs of a group, rows]` of one group."""

    group: int
    output: int  # its first
    outputs: int
    row: int
    rows: int


class Devices(NamedTuple):
    """One device for each weight, in the matrix's order."""

    constants: Tensor
    states: Tensor  # less their references
    weights: Tensor  # as they are read. Without write noise it is `states` itself
    step: float  # the nominal one
    pulse: Formula
    write: Formula | None
    stream: int  # the first of their streams of noise


class Job(NamedTuple):
    plan: PulsePlan
    key: int
    blocks: tuple[Block, ...]
    slow: Devices
    fast: Devices | None
    reading: Formula  # of a column of the fast array
    waited: int  # samples since the last transfer
    transfers: int  # so far, in each block
    # Those that the plan does not use are None.
    buffer: Tensor | None
    mean: Tensor | None
    past_mean: Tensor | None
    choppers: Tensor | None  # +1 or -1 for each row of each block
    peaks: Tensor | None  # for each block, the running means of the largest input and gradient, in float64
