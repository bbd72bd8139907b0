"""The runtime: the compiled module, and what it needs to serve a call."""
