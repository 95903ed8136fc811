"""Builds candidates, checks their values against a reference, and only then times them."""

from tunespace.measure.building import Assignment
from tunespace.measure.runner import Runner

__all__ = ["Assignment", "Runner"]
