"""The operators of a distributed plan, one file for each family."""
