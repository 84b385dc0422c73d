"""The functions of FlashInfer that we call, in PyTorch. A test compares the signatures with the real library's."""

import math

import torch
import torch.nn.functional as F


def _check(*tensors):
    assert all(x.stride(-1) == 1 and not x.data_ptr() % 16 for x in tensors)
    assert not any(stride % 8 for x in tensors for stride in x.stride()[:-1])


def rmsnorm(input, weight, eps=1e-6, out=None, enable_pdl=None):
    _check(input, weight, out)
    assert input.ndim == 2
    return out.copy_(F.rms_norm(input.float(), weight.shape, weight.float(), eps))


def gemma_rmsnorm(input, weight, eps=1e-6, out=None, enable_pdl=None):
    return rmsnorm(input, weight.float() + 1, eps, out)


def _gated(activation):
    def gated(input, out=None, enable_pdl=None):
        assert input.is_contiguous()
        gate, up = input.float().chunk(2, -1)
        return (activation(gate) * up).to(input.dtype)

    return gated


silu_and_mul, gelu_and_mul = _gated(F.silu), _gated(F.gelu)
gelu_tanh_and_mul = _gated(lambda x: F.gelu(x, approximate="tanh"))


def single_prefill_with_kv_cache(q, k, v, *, causal=False, sm_scale=None, return_lse=False):
    _check(q, k, v)
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    scores = torch.einsum("qhd,hkd->qhk", q.float(), k) * (sm_scale or q.shape[-1] ** -0.5)
    if causal:
        hidden = torch.ones(len(q), k.shape[1], dtype=torch.bool, device=q.device).triu(k.shape[1] - len(q) + 1)
        scores = scores.masked_fill(hidden[:, None], -math.inf)
    out = torch.einsum("qhk,hkd->qhd", scores.softmax(-1), v).to(q.dtype).contiguous()
    return (out, scores.logsumexp(-1) / math.log(2)) if return_lse else out


def single_decode_with_kv_cache(q, k, v, kv_layout="NHD", *, sm_scale=None):
    assert kv_layout == "HND" and q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
    return single_prefill_with_kv_cache(q[None], k.transpose(0, 1), v.transpose(0, 1), sm_scale=sm_scale)[0]
