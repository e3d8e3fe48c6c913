"""Transports, which move packets between ranks over MPI, TCP or threads."""
