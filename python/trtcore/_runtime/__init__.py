"""A compiled module and its calls."""
