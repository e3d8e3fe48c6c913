"""Keeps the records of recent queries (`history`), and shows them (the other modules).

Those take plain `Profile` values, so they may run in a process that is not a rank.
"""
