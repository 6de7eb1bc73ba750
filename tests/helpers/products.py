"""The variants of the GEMM and NVFP4 kernels to compile."""

from itertools import cycle

from metrale import nvfp4
from metrale.formats.weights.nvfp4 import Nvfp4
from metrale.formats.weights.unquantized import unquantized
from metrale.gemm import fusion, large_m, small_m
from metrale.gemm.problem import Problem
from metrale.nvfp4 import quantization, rearrange, tiles
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.gemm import Decomposition, LargeM, plan_for


def variants(gpu):
    yield from nvfp4_variants(gpu)
    for dtype, weights in [(BF16, Nvfp4()), (F16, Nvfp4()), (F16, unquantized(BF16))]:
        for m, n in [
            (1, 4096),
            (8, 4096),
            (16, 28672),
            (24, 1024),
            (32, 1024),
            (256, 4096),
            (4096, 4096),
        ]:
            yield from gemm_variants(Problem(m, n, 4096, dtype, weights, 0, gpu))

    fusions = [(fusion.NO_PROLOGUE, each) for each in (fusion.RESIDUAL, fusion.SWIGLU)]
    if gpu.is_hopper:
        norm = fusion.norm_prologue(64)
        fusions += [(norm, each) for each in (fusion.SWIGLU, fusion.ROPE_APPEND)]
        fusions.append((fusion.quantize_prologue(64, "search"), fusion.STORE))
    for each in fusions:
        yield from gemm_variants(Problem(1, 64, 64, BF16, Nvfp4(), 0, gpu, *each))


def gemm_variants(problem):
    gpu = problem.gpu
    chosen = plan_for(problem.weights.twin, problem.m, problem.n, problem.k, gpu)
    if isinstance(chosen, LargeM):
        yield large_m.variant(problem, chosen)
        split = LargeM(32, 1, 1, 8, Decomposition.WORKSPACE_SPLIT_K, chain_count=8)
        yield large_m.reduce_variant(problem, split)
    else:
        yield small_m.variant(problem, chosen, small_m.room(gpu, gpu))


def nvfp4_variants(gpu):
    untyped = [rearrange.SWIZZLE, rearrange.UNSWIZZLE, rearrange.TRANSPOSE]
    for kernel in (*untyped, tiles.PACK, tiles.UNPACK, tiles.PUBLISH):
        yield kernel.variant(gpu)
    for dtype in (BF16, F16, F32):
        for kernel in (tiles.DEQUANTIZE, quantization.AMAX):
            yield kernel.variant(gpu, Element=dtype)
    for recipe, dtype in zip(nvfp4.RECIPES, cycle((BF16, F16, F32))):
        for kernel in (quantization.QUANTIZE, quantization.QUANTIZE_INPUT):
            yield kernel.variant(gpu, Element=dtype, Recipe=quantization.recipe_type(recipe))
