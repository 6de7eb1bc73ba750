"""A KV cache's formats, and a view of its arrays on the host."""

from .formats import Format, Geometry, Plain
from .view import View

__all__ = ["Format", "Geometry", "Plain", "View"]
