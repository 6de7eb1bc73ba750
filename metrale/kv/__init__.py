"""A view of a KV cache, and the appends and the dequantisation that go through it."""
