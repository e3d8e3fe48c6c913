"""Drives the real protocol through random programs and random delays, one step at a time.

A seed fixes everything, so a failure replays:
`python -m tests.collectives.protocol.simulation 1234`.
"""
