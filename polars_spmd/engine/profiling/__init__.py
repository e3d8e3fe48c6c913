"""Keeps the records of recent queries (`history`), and shows them (the other modules).

What shows takes plain `Profile` values, so it may run in a process that is not a rank.
"""
