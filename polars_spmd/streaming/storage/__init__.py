"""Files and objects, and the commit that changes many of them as one.

See docs/internals/commits.md.
"""
