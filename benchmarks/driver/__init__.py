"""What one driver costs and gains: UDFs on all cores, starting ranks, and small queries."""
