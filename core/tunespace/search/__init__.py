"""Finds the fastest candidate: families bound to a function, a strategy for each kind of family, and the budget.

The parent process decides and records. Rules, compilers and cost models run in workers, as the jobs in `jobs.py`.
"""
