"""Builds candidates, checks their values against a reference, and only then times them."""

from tunespace.measure.building import Assignment
from tunespace.measure.devices import DeviceLost, Devices
from tunespace.measure.runner import CannotRun, Runner

__all__ = ["Assignment", "CannotRun", "DeviceLost", "Devices", "Runner"]
