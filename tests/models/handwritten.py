"""Modules as people write them, and look-alikes that compute something else."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16


class Formula(nn.Module):
    """Each formula gets a class, named as if it were the real thing."""

    def __init__(self):
        super().__init__()
        self.w, self.b = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.eps = 1e-3


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.ab, self.act, self.drop = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Dropout(0.3)


def norm(forward):
    return type("RMSNorm", (Formula,), {"forward": forward})()


def mlp(forward):
    return type("MLP", (Projections,), {"forward": forward})()


def rms(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def counts_its_calls(m, x):
    m.eps = m.eps * 2
    return rms(x, m.eps) * m.w


SEEN = {}


def keeps_its_result(m, x):
    SEEN["result"] = m.w * rms(x, m.eps)
    return SEEN["result"]


NORMS = {
    "llama": lambda m, x: m.w * rms(x.float(), m.eps).to(x.dtype),
    "gemma": lambda m, x: (rms(x.float(), m.eps) * (1 + m.w.float())).type_as(x),
    "no weight": lambda m, x: x / torch.sqrt((x * x).sum(dim=-1, keepdim=True) / x.shape[-1] + m.eps),
    "functional": lambda m, x: F.rms_norm(x, (x.size(-1),), m.w),
    "layer": lambda m, x: m.w * (x - x.mean(-1, keepdim=True)) / (x.var(-1, False, True) + m.eps).sqrt() + m.b,
    "layer with offset": lambda m, x: F.layer_norm(x, m.w.shape, m.w + 1, m.b, m.eps),
    "gated": lambda m, x, z: rms(x, m.eps) * m.w * F.silu(z),
    "gated first": lambda m, x, z: rms(x * z.sigmoid(), m.eps) * m.w,
    "residual": lambda m, x, r: (rms(x + r, m.eps) * m.w, x + r),
}
NOT_NORMS = {
    "epsilon outside": lambda m, x: m.w * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-8),
    "clamp": lambda m, x: m.w * rms(x.clamp(-6e4, 6e4), m.eps),
    "soft cap": lambda m, x: m.w * rms(1e9 * torch.tanh(x / 1e9), m.eps),
    "scale": lambda m, x: m.w * rms(x, m.eps) * 1.0001,
    "unbiased": lambda m, x: m.w * (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + m.eps).sqrt(),
    "stops gradients": lambda m, x: m.w * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.eps).detach(),
    "rounds": lambda m, x: m.w * rms(x, m.eps).bfloat16().float(),
    "rare branch": lambda m, x: m.w * rms(x, m.eps) if x.sum() < 1e9 else x,
    "long inputs": lambda m, x: m.w * rms(x, m.eps) if x.shape[1] < 4096 else x,
    "long inputs by int": lambda m, x: m.w * rms(x, m.eps) if int(x.shape[1]) < 4096 else x,
    "first tokens": lambda m, x: m.w * rms(x[:, :4096], m.eps),
    "noise": lambda m, x: m.w * rms(x, m.eps) + 1e-12 * torch.randn_like(x),
    "stash": keeps_its_result,
    "blocks of tokens": lambda m, x: m.w * rms(x.split(8, 1)[0], m.eps),
    "state": counts_its_calls,
}
MLPS = {
    "up first": lambda m, x: m.c(m.a(x) * F.silu(m.b(x))),
    "written out": lambda m, x: m.c((gate := m.a(x)) * torch.sigmoid(gate) * m.b(x)),
    "packed": lambda m, x: m.drop(m.c(m.act((both := m.ab(x))[..., :WIDTH]) * both[..., WIDTH:])),
    "interleaved": lambda m, x: m.c(F.relu((both := m.ab(x))[..., ::2]) * both[..., 1::2]),
    "clamped": lambda m, x: m.c(F.silu(m.a(x).clamp(max=0.5)) * m.b(x).clamp(-0.5, 0.5)),
    "scaled": lambda m, x: F.dropout(m.c(F.silu(m.a(x) * 0.7) * m.b(x)), 0.2, m.training) * 1.5,
}
NOT_MLPS = {
    "one clamp": lambda m, x: m.c(F.silu(m.a(x)) * m.b(x).clamp(max=900)),
    "clamped product": lambda m, x: m.c((F.silu(m.a(x)) * m.b(x)).clamp(-6e4, 6e4)),
    "other limits": lambda m, x: m.c(F.silu(m.a(x).clamp(max=800)) * m.b(x).clamp(-900, 900)),
    "residual": lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) + 1e-3 * x,
    "frozen gate": lambda m, x: m.c(F.silu(torch.no_grad()(m.a)(x)) * m.b(x)),
    "no autocast": lambda m, x: m.c(F.silu(torch.autocast("cpu", enabled=False)(m.a)(x)) * m.b(x)),
    "quick gelu": lambda m, x: m.c((gate := m.a(x)) * torch.sigmoid(1.702 * gate) * m.b(x)),
}


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(8, WIDTH) / 4), nn.Parameter(torch.randn(8))


def softmax_of_the_best(m, x):
    best, ids = F.linear(x, m.w, m.b).topk(3)
    return best.softmax(1) * 1.5, ids


def corrected_sigmoid(m, x):
    scores = F.linear(x, m.w).sigmoid()
    ids = (scores + m.b).topk(2, dim=-1).indices
    return ids, scores.gather(1, ids) * 2.5


ROUTERS = {
    "softmax": lambda m, x: tuple(F.linear(x, m.w).softmax(-1).topk(2)),
    "softmax of the best": softmax_of_the_best,
    "sigmoid": corrected_sigmoid,
    "lowest": lambda m, x: tuple(F.linear(x, m.w).softmax(-1).topk(2, largest=False)),
}


def halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def by_positions(q, k, cos, sin, positions):
    cos, sin = cos[positions].unsqueeze(1), sin[positions].unsqueeze(1)
    return q * cos + halves(q) * sin, k * cos + halves(k) * sin


def by_sections(q, k, cos, sin, sections):
    cos, sin = (torch.cat([x[i % 3] for i, x in enumerate(each.split(sections * 2, -1))], -1) for each in (cos, sin))
    return q * cos[:, None] + halves(q) * sin[:, None], k * cos[:, None] + halves(k) * sin[:, None]


def partial_pairs(x, cos, sin):
    part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat((part * cos + pairs(part) * sin, rest), -1)


def complex_product(x, turns):
    assert turns.shape == (x.shape[1], x.shape[-1] // 2)
    points = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(points * turns[:, None]).flatten(3).type_as(x)


def backwards(x, cos, sin):
    first, second = x.chunk(2, 3)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], 3)


def scaled_rope(x, cos, sin):
    return (x * cos + halves(x) * sin) * 1.001


def clamped_rope(x, cos, sin):
    return (x * cos + halves(x) * sin).clamp(max=900)


class Rotating(nn.Module):
    """Each subclass writes RoPE out in its own way. It takes q and k as (batch, head, token, feature)."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cos", torch.randn(9, WIDTH))
        self.register_buffer("sin", torch.randn(9, WIDTH))

    def turned(self, x):
        return halves(x)

    @staticmethod
    def both(q, k, cos, sin):
        return q * cos + pairs(q) * sin, k * cos + pairs(k) * sin


class InExpressions(Rotating):
    def forward(self, q, k):
        n = q.shape[2]
        return q * self.cos[:n] + halves(q) * self.sin[:n], self.sin[:n] * self.turned(k) + self.cos[:n] * k


class InStatements(Rotating):
    def forward(self, q, k):
        cos, sin = self.cos[: q.shape[2], ::2], self.sin[: q.shape[2], ::2]
        a, b = q.chunk(2, -1)
        q = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
        half = k.shape[-1] // 2
        a, b = k[..., :half], k[..., half:]
        first = a * cos + b * sin
        k = torch.cat([first, b * cos - a * sin], 3).type_as(k)
        return q, k


class InAMethod(Rotating):
    def forward(self, q, k):
        cos, sin = self.cos[: q.shape[2]], self.sin[: q.shape[2]]
        return self.both(q, k, cos, sin)


class KeepsAHalf(Rotating):
    def forward(self, q, k):
        cos, sin = self.cos[: q.shape[2], ::2], self.sin[: q.shape[2], ::2]
        a, b = q.chunk(2, -1)
        q = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
        return q, k * cos.sum() - halves(k) * self.sin[: q.shape[2]] * 1.001, a


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, turns):
        by_head = (*x.shape[:2], 2, -1)
        q, k, v = self.q(x).view(by_head), self.k(x).view(by_head), self.v(x).view(by_head)
        q, k, v = (each.transpose(1, 2) for each in (complex_product(q, turns), complex_product(k, turns), v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class NewGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), NewGELU(), nn.Linear(24, WIDTH))

    def forward(self, x, turns):
        x = x + self.attn(self.ln_1(x), turns)
        x = x + self.mlp(self.ln_2(x))
        return x


class InPlaceBlock(nn.Module):
    """In half types the norm works on a copy, so stock may overwrite its input."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(norm(NORMS["llama"]), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        residual = x * 2
        x = residual
        residual += self.block(x)
        return residual


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(11, WIDTH), nn.ModuleList([Block()])
        self.ln_f, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 11)
        self.register_buffer("turns", torch.polar(torch.ones(9, 4), torch.randn(9, 4)))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.turns[: tokens.shape[1]])
        return self.head(self.ln_f(x))
