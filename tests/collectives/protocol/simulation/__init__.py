"""Drives the real protocol through random programs and random delays, on one thread.

A seed fixes everything, so a failure replays:
`python -m tests.collectives.protocol.simulation 1234`.
"""
