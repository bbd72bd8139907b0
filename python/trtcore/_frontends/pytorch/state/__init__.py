"""Finds what a model keeps between calls, undoes changes to it, and decides what an engine can carry."""
