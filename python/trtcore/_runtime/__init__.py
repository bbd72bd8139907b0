"""The Python side of the C++ runtime: signatures, operators and drivers."""
