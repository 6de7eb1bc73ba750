from metrale.testing import exponential, tensor_cores


def variants(gpu):
    """Of the kernels with which `metrale doctor` checks a card."""
    yield tensor_cores.variant(gpu)
    yield exponential.variant(gpu)
