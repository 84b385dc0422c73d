"""Chooses among the portable kernels."""

from __future__ import annotations

from flag_gems.ops.products.gemm import IN_ORDER, Product, Start
from flag_gems.ops.products.matvec import multiply_row
from flag_gems.ops.products.tiled import is_tiny, multiply_tiled, multiply_tiny
from flag_gems.runtime.builder import PlanBuilder


def has_vector(product: Product) -> bool:
    return 1 in product.out.shape[1:] and product.terms == 1


def portable(p: PlanBuilder, product: Product, start: Start = IN_ORDER) -> None:
    if not product.out.numel:
        return
    if is_tiny(product):
        multiply_tiny(p, product, start)
    elif has_vector(product):
        multiply_row(p, product if product.out.shape[1] == 1 else product.transposed(), start)
    else:
        multiply_tiled(p, product, start)
