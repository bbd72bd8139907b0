"""Generates text with a language model whose steps run in engines."""
