"""Probes, which check at first use an engine that could not be run when it was built."""
