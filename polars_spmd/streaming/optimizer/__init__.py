"""Rewrites a plan of operators: by rules, then by statistics, and while it runs by filters."""
