"""The indexer's [batch, queries, heads, keys] scores are lazy, and their weighted sum over heads is one op.

    scores = torch.matmul(q.float(), k.transpose(-1, -2).float().unsqueeze(1))    rewritten, to give `_Scores`
    scores = F.relu(scores * scale)                                               still lazy
    torch.matmul(weights.unsqueeze(-2), scores)                                   `indexer_logits`

Any other use computes the scores.
"""

from __future__ import annotations

import ast
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from flag_gems.fused.binding import autocast, needs_grad
from flag_gems.fused.mla.indexer import LARGEST, indexer_logits
from flag_gems.models.attention.deferred import Deferred
from flag_gems.models.patching import is_ours, is_unmeasured
from flag_gems.models.source import rebuilt, tree_of
from flag_gems.models.syntax import replace, statement_of
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.dtypes import HALVES

_PRODUCT = "torch.matmul({}.float(), {}.transpose(-1, -2).float().unsqueeze(1))"


class _Scores(Deferred):
    """factor * q . keys, or its ReLU."""

    operands: tuple[Tensor, Tensor]
    factor: float
    is_rectified: bool

    def then(self, function: Any, args: Any, factor: float, is_rectified: bool) -> _Scores:
        result = _Scores.of(lambda: function(self.value(), *args), self.shape, self.dtype, self.device)
        result.operands, result.factor, result.is_rectified = self.operands, self.factor * factor, is_rectified
        return result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any((kwargs or {}).values()):
            match args:
                case (_Scores(computed=None) as scores, float(factor)) if function in (Tensor.mul, Tensor.__mul__):
                    if 0 < factor < math.inf:
                        return scores.then(function, [factor], factor, scores.is_rectified)
                case (_Scores(computed=None) as scores,) if function in (F.relu, torch.relu):
                    return scores.then(function, [], 1.0, True)
                case (weights, _Scores(computed=None, is_rectified=True) as scores) if function is torch.matmul:
                    batch, queries, heads, _ = scores.shape
                    fits = is_ours(weights) and weights.shape == (batch, queries, 1, heads) and not needs_grad(weights)
                    if fits and weights.dtype is torch.float32:
                        logits = indexer_logits(*scores.operands, weights[:, :, 0] * scores.factor)
                        return logits.to(scores.dtype).unsqueeze(2)
        return super().__torch_function__(function, types, args, kwargs)


def _product(q: Tensor, k: Tensor) -> Tensor:
    return torch.matmul(q.float(), k.transpose(-1, -2).float().unsqueeze(1))


def _scores(q: Tensor, k: Tensor) -> Tensor:
    if is_compiling() or not (is_ours(q) and is_ours(k) and (q.ndim, k.ndim) == (4, 3)) or needs_grad(q, k):
        return _product(q, k)
    queries, keys = autocast(q, k)
    fits = queries.dtype is keys.dtype and q.shape[::3] == k.shape[::2] and max(q.shape[2:]) <= LARGEST
    pays = keys.dtype in HALVES or (keys.dtype is torch.float32 and ambient.policy != "fastest")
    if not (fits and pays) or is_unmeasured("flag_gems::indexer_logits", "attention", q.device):
        return _product(q, k)
    dtype = keys.dtype if torch.is_autocast_enabled(q.device.type) else torch.float32
    scores = _Scores.of(lambda: _product(q, k), (*q.shape[:3], k.shape[1]), dtype, q.device)
    scores.operands, scores.factor, scores.is_rectified = (queries, keys), 1.0, False
    return scores


@functools.lru_cache(64)
def with_lazy_scores(forward: Any) -> Any:
    """The same function if it has no such product."""
    tree = tree_of(forward) if getattr(forward, "__globals__", {}).get("torch") is torch else None
    for node in list(ast.walk(tree)) if tree else ():
        if isinstance(node, ast.Call) and len(node.args) == 2:
            names = [ast.unparse(each).partition(".")[0] for each in node.args]
            if all(map(str.isidentifier, names)) and ast.unparse(node) == _PRODUCT.format(*names):
                replace(tree, node, statement_of(f"gems_scores({', '.join(names)})", node).value)  # type: ignore[arg-type]
                return rebuilt(forward, tree, dict(gems_scores=_scores))  # type: ignore[arg-type]
    return forward
