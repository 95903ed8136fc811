"""One model: reading it, fusing it into the functions that become tasks, and linking their kernels into a library.

Nothing here knows of stores or searches.
"""
