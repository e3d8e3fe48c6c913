"""The coordination protocol, as state machines without threads, clocks or I/O.

A `Node` is one rank. Calls and messages go in, messages and callbacks come out, and time passes
only when `Node.tick` says so. One thread drives a node; `ScopeTree` alone is shared with others.
"""
