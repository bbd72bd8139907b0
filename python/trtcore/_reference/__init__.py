"""The reference executor, which runs a network layer by layer on the CPU."""
