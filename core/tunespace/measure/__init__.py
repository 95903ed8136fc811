"""Checks a candidate's values against a reference, and only then times it.

It also has the worker processes in which rules and kernels run, and the sites that supply workers and devices.
"""
