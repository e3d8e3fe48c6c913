"""What the Python functions in a plan depend on besides their arguments."""
