"""Ray as a backend of the remote engine, and collective groups of Ray actors."""
