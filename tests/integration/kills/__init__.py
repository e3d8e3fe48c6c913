"""Generated jobs, killed with SIGKILL at random points and resumed on random numbers of ranks.

`python -m tests.integration.kills COUNT` runs any number of them.
"""
