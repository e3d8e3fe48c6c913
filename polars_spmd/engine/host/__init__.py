"""This process and its machine: cores, memory, GPUs, threads and the installed Polars."""
