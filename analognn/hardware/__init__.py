"""Chips that `convert` puts a network on, and the functions that operate them."""

from analognn.graph import Product
from analognn.hardware.control import configure, drift, evaluate_chips, program, step
from analognn.hardware.crossbar import (
    Crossbar,
    CrossbarArray,
    InputCoding,
    InputRange,
    ReadOut,
    UpdateRule,
    WeightMapping,
)
from analognn.hardware.crossbar.devices import PCM, Device, MeasuredDevice, ReRAM
from analognn.hardware.crossbar.effects import IRDrop, ReadNoise
from analognn.hardware.deployment.adapt import adapt
from analognn.hardware.deployment.calibrate import calibrate
from analognn.hardware.deployment.ranges import read_ranges, write_ranges
from analognn.hardware.description import Description, setting
from analognn.hardware.layer import ChipLayer, ProgrammedLayer
from analognn.hardware.photonics import DetectorNoise, MZIMesh, RingBank, read_phases
from analognn.hardware.signal_chain import SignalChain
from analognn.hardware.signal_chain.fixed_range import soft_clamps

__all__ = [
    "PCM",
    "ChipLayer",
    "Crossbar",
    "CrossbarArray",
    "Description",
    "DetectorNoise",
    "Device",
    "IRDrop",
    "InputCoding",
    "InputRange",
    "MZIMesh",
    "MeasuredDevice",
    "Product",
    "ProgrammedLayer",
    "ReRAM",
    "ReadNoise",
    "ReadOut",
    "RingBank",
    "SignalChain",
    "UpdateRule",
    "WeightMapping",
    "adapt",
    "calibrate",
    "configure",
    "drift",
    "evaluate_chips",
    "program",
    "read_phases",
    "read_ranges",
    "setting",
    "soft_clamps",
    "step",
    "write_ranges",
]
