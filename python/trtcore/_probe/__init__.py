"""Checks an engine that has not run where it was built against what its network gives on made-up inputs."""
