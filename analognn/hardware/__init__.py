"""Chips that `convert` puts a network on, and the functions that operate them."""

from analognn.graph import Product
from analognn.hardware.conductances.exchange import read_conductances, write_conductances
from analognn.hardware.control import configure, drift, evaluate_chips, program, step
from analognn.hardware.costs.meter import cost
from analognn.hardware.costs.record import Cost
from analognn.hardware.crossbar import (
    Crossbar,
    CrossbarArray,
    InputCoding,
    InputRange,
    ReadOut,
    UpdateRule,
    WeightMapping,
)
from analognn.hardware.crossbar.circuit.adc_tables import SARADC, MeasuredADC, TableADC
from analognn.hardware.crossbar.circuit.wires import Wires
from analognn.hardware.crossbar.devices import PCM, Device, MeasuredDevice, ReRAM
from analognn.hardware.crossbar.effects import IRDrop, ReadNoise
from analognn.hardware.deployment.adapt import adapt
from analognn.hardware.deployment.calibrate import calibrate
from analognn.hardware.deployment.ranges import read_ranges, write_ranges
from analognn.hardware.description import Description, setting
from analognn.hardware.layer import ChipLayer, ProgrammedLayer
from analognn.hardware.photonics import DetectorNoise, MZIMesh, RingBank, read_phases
from analognn.hardware.pulsed import PulsedCrossbar
from analognn.hardware.pulsed.counts import count_pulses
from analognn.hardware.pulsed.devices import ConstantStep, PulsedDevice, SoftBounds
from analognn.hardware.pulsed.measured import MeasuredPulses
from analognn.hardware.pulsed.updates import AGAD, MixedPrecision, PulsedSGD, TikiTaka, TTv2
from analognn.hardware.searching.course import search
from analognn.hardware.searching.front import Front
from analognn.hardware.searching.point import DesignPoint
from analognn.hardware.signal_chain import SignalChain
from analognn.hardware.signal_chain.fixed_range import soft_clamps
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate

__all__ = [
    "AGAD",
    "PCM",
    "SARADC",
    "ChipLayer",
    "ConstantStep",
    "Cost",
    "Crossbar",
    "CrossbarArray",
    "Description",
    "DesignPoint",
    "DetectorNoise",
    "Device",
    "Estimate",
    "Front",
    "IRDrop",
    "InputCoding",
    "InputRange",
    "MZIMesh",
    "MeasuredADC",
    "MeasuredDevice",
    "MeasuredPulses",
    "MixedPrecision",
    "Product",
    "ProgrammedLayer",
    "PulsedCrossbar",
    "PulsedDevice",
    "PulsedSGD",
    "ReRAM",
    "ReadNoise",
    "ReadOut",
    "RingBank",
    "SignalChain",
    "SoftBounds",
    "TTv2",
    "TableADC",
    "Technology",
    "TikiTaka",
    "UpdateRule",
    "WeightMapping",
    "Wires",
    "adapt",
    "calibrate",
    "configure",
    "cost",
    "count_pulses",
    "drift",
    "evaluate_chips",
    "program",
    "read_conductances",
    "read_phases",
    "read_ranges",
    "search",
    "setting",
    "soft_clamps",
    "step",
    "write_conductances",
    "write_ranges",
]
