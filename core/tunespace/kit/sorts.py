"""How a rule recognises a sort, whose TIR is too intricate to be read."""

SORT_ANNOTATION = "tunespace.sorts"
"""Marks the only block of a function of integer keys and int64 positions, both of one shape with three axes.

It gives the positions that put the keys in ascending order along the middle axis. Equal keys keep their order.
"""
