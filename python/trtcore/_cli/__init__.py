"""The command `trtcore`."""
