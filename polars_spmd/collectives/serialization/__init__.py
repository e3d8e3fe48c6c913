"""Turns frames and arrays into bytes for each destination, and back."""
