"""The names that `attnkit` exports."""

from attnkit.dispatch.backend import Backend, Knob
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.capability import Capability, Exclusion
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import Problem

__all__ = [
    "Backend",
    "BackwardCall",
    "Capability",
    "Device",
    "Exclusion",
    "ForwardCall",
    "Gradients",
    "Knob",
    "Problem",
]
