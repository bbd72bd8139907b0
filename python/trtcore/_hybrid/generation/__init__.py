"""Generating text through engines."""
