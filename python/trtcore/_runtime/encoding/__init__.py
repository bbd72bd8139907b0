"""Encodes programs, call forms and baked-in values as JSON, for saved files and pickles."""
