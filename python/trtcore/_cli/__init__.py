"""The `trtcore` command."""
