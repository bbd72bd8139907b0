"""Saved files and the cache. docs/file-format.md describes what they hold."""
