"""The cache on the host."""

import numpy as np
from numpy.typing import DTypeLike

from ..floats import BF16
from ..kv.formats import Storage
from ..kv.view import View
from .layout import Layout


class Cache(View):
    """A view that allocates the layout's arrays, unless it is given them."""

    def __init__(
        self, layout: Layout, dtype: DTypeLike = BF16, storage: Storage | None = None
    ) -> None:
        storage = storage or {name: np.zeros(*kind) for name, kind in layout.arrays().items()}
        super().__init__(layout, dtype, storage)
