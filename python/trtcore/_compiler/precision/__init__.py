"""The compiler's choices of lower precision."""
