"""One function to tune: its normal form, and a fingerprint of what it computes.

It comes from a spec such as `matmul:512x512x512:f32`, from `file.py:name`, or from Python.
"""
