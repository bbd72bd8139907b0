"""Decides which operators compute in lower precision, and which stay in float32."""
