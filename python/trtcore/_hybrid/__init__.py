"""Compiles models whose own Python runs around engines. Only this layer imports transformers."""
