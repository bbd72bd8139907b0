"""Saving and loading compiled modules."""
