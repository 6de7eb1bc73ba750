"""Attention over a view of a KV cache. It reads a view, a batch and a mask, and owns nothing.

`forward.run` chooses the decode or the prefill kernel, or their twin.
"""
