"""Matrix products with weights of any format in `metrale.formats.weights`."""

from .api import linear

__all__ = ["linear"]
