"""From a PyTorch model to the graph that the C++ core converts."""
