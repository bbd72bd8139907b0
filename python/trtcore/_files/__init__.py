"""Saves and loads compiled modules."""
