"""The KV formats, and a view of a pool's arrays on the host."""

from .batch import Request, requests_of
from .formats import Format, Geometry, Plain
from .fp8 import Fp8
from .view import View

__all__ = ["Format", "Fp8", "Geometry", "Plain", "Request", "View", "requests_of"]
