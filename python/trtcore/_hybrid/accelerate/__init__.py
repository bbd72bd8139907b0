"""Puts engines in place of the modules inside any object, from the calls that they really get."""
