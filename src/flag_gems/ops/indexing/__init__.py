"""Ops whose addresses come from data: gather, scatter, advanced indexing, embedding and stream compaction.

Each op describes its access with `addressing`. `gather_scatter` runs it in one launch, with `atomics` for reductions.
Deterministic reductions go through `index_sort` and `segment_reduce` instead. `scatter_strategy` chooses between them.
"""
