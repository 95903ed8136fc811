"""One loop for both kinds of family: share out the budget, ask for a batch, measure it, learn.

The parent process decides and records; rules, compilers and cost models run in workers (`jobs`).
"""
