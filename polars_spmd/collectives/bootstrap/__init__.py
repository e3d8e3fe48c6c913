"""Starts and ends a job on MPI, TCP or threads."""
