"""Probes, with which an engine that could not be run when it was built is checked at first use.

A probe consists of trials. A trial has one call for each of the engine's optimal shapes, all with the same seed.
"""
