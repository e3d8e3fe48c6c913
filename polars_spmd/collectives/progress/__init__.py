"""The progress thread, which runs the protocol, and the calls that wait for it."""
