"""Sorts and hash steps on one rank's rows, for when they do not fit in memory."""
