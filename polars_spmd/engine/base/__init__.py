"""What all engines have in common towards Polars: options, sink methods and result handles."""
