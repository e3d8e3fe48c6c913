"""Static analysis of a plan's Python functions: the values they capture, and their state."""
