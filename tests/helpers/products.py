"""The variants of the GEMM, NVFP4 and MoE kernels to compile."""


def variants(gpu):
    hopper = {"HOPPER": int(gpu.is_hopper)}
    yield "nvfp4/rearrange.cu", {}
    for element in ("BF16", "F16", "float"):
        yield "nvfp4/convert.cu", {"ELEMENT": element}
    for index, recipe in enumerate(nvfp4.RECIPES):
        name, element = (
            reference.nvfp4.RECIPES[recipe].__name__,
            ("BF16", "F16", "float")[index % 3],
        )
        yield "nvfp4/quantize.cu", {"ELEMENT": element, "RECIPE": name} | hopper
    for dtype, stored in [(BF16, None), (F16, None), (F16, BF16)]:
        for m, n in [(1, 4096), (1, 28672), (24, 1024), (4096, 4096)]:
            product = Product(m, n, 4096, dtype, stored, 0, gpu)
            cut = plan(m, n, 4096, nvfp4=stored is None, gpu=gpu)
            if isinstance(cut, ManyRows):
                yield many_rows.SOURCE, many_rows.defines(product, cut)
                yield many_rows.ADD_SOURCE, product.defines
            else:
                yield from few_rows_variants(product, cut)
    yield "moe/route.cu", {"ELEMENT": "float"} | hopper
    yield "moe/sort.cu", {"ELEMENT": "BF16"} | hopper
    for stored, tokens in [(None, 1), (None, 64), (None, 4096), (BF16, 1), (BF16, 4096)]:
        cuts = reference.moe.plan(tokens, 8, Sizes(128, 2048, 768, True, stored is None), gpu=gpu)
        product, room = Product(8, 8, 2048, BF16, stored, 0, gpu), few_rows.shared_bytes(gpu)
        shape = product, cuts.up, "SILU", True
        if isinstance(cuts.up, ManyRows):
            yield "moe/many_rows.cu", kernels.many_rows_defines(*shape, gathers=not stored)
        else:
            yield "moe/few_rows.cu", kernels.few_rows_defines(*shape, cuts.sorts, room)


def few_rows_variants(product, cut):
    room = few_rows.shared_bytes(product.gpu)
    for claim in claims(cut, cut.blocks(product.n), product.gpu):
        yield few_rows.SOURCE, few_rows.defines(product, cut, claim, room)
