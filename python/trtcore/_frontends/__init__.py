"""The front ends, each of which presents one kind of model to the compiler as a `Source`."""
