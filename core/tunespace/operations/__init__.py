"""What users ask for, one file for each verb.

The package's top-level names and the command line are both thin layers over these.
"""
