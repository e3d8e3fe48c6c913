"""`SPMDEngine`, which every rank of a job calls with the same queries."""
