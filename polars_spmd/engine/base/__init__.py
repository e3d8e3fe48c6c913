"""What all engines have in common: the base class, option checks and result handles."""
