"""How evenly the ranks share work when one key is hot, or one rank is slow."""
