"""Operators that write a result, and the steps by which their output appears all at once."""
