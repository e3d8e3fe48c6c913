"""Moves a table's rows between ranks."""
