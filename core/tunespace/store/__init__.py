"""One SQLite file of measurements, each committed as it is made, and the recipes that rebuild their kernels.

Listing a store needs neither TVM nor any plugin.
"""
