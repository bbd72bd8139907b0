"""Generating text. Only this package imports transformers."""
