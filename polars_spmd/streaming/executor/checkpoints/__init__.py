"""Saves a job's finished work, and reuses it when the same job is resumed."""
