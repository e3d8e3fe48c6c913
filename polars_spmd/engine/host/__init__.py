"""Inspects and configures this process and its machine: cores, memory, GPUs, threads and Polars."""
