"""Models that do not export: engines for the parts that do, and Python for the rest."""
