"""A whole network as JSON and safetensors, which can be loaded without running anything that they hold."""

from analognn.saving.network import load, save

__all__ = ["load", "save"]
