from metrale.testing.tensor_cores import variant


def variants(gpu):
    yield variant(gpu)
