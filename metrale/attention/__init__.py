"""Attention over a view of a KV cache."""
