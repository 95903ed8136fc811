"""What users ask for, one file each: tuning, looking up, checking, diagnosing.

The package's top level and the command line are both thin layers over these.
"""
