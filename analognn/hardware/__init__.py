"""Chips that `convert` puts a network on, and the functions that operate them."""

from analognn.graph import Product
from analognn.hardware.control import calibrate, configure, drift, evaluate_chips, program
from analognn.hardware.crossbar import Crossbar
from analognn.hardware.crossbar.devices import PCM, Device, MeasuredDevice, ReRAM
from analognn.hardware.crossbar.effects import IRDrop, ReadNoise
from analognn.hardware.description import Description, setting
from analognn.hardware.layer import ChipLayer, ProgrammedLayer
from analognn.hardware.photonics import DetectorNoise, MZIMesh, RingBank, read_phases
from analognn.hardware.signal_chain import SignalChain

__all__ = [
    "PCM",
    "ChipLayer",
    "Crossbar",
    "Description",
    "DetectorNoise",
    "Device",
    "IRDrop",
    "MZIMesh",
    "MeasuredDevice",
    "Product",
    "ProgrammedLayer",
    "ReRAM",
    "ReadNoise",
    "RingBank",
    "SignalChain",
    "calibrate",
    "configure",
    "drift",
    "evaluate_chips",
    "program",
    "read_phases",
    "setting",
]
