"""Linear attention and state spaces against the recurrence, token by token in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.fused.recurrence import reference
from flag_gems.fused.recurrence.chunked import chunked_recurrence
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.recurrence import TOLERANCES

wide = Tensors(flag_gems.device, torch.float32)
RULES = ("delta", "kda", "mamba2")
# The range of -g, the log of the decay.
GATES = {"usual": (1e-3, 1.0), "near 1": (1e-7, 1e-4), "near 0": (3.0, 12.0), "mixed": (1e-5, 300.0)}


@pytest.fixture(autouse=True)
def kernels_only():
    torch.manual_seed(0)
    with flag_gems.only_enable(include=[], policy="strict"):
        yield


def make(rule, dtype, batch, length, heads, dims, gates="usual", sequences=None):
    """q, k, v, g, beta and the initial state. The keys share a direction, so that the delta rule has work to do."""
    t, (low, high) = wide.of(dtype), map(math.log, GATES[gates])
    q, k = t(batch, length, heads[0], dims[0]), t(batch, length, heads[0], dims[0]) + t(heads[0], dims[0])
    g = -wide(batch, length, heads[1], *dims[: rule == "kda"]).uniform_(low, high).exp()
    state = wide(sequences or batch, heads[1], *dims)
    return [q, k, t(batch, length, heads[1], dims[1]), g, t(batch, length, heads[1]).sigmoid(), state]


def chunked(rule, q, k, v, g, beta, state, cu_seqlens=None):
    if rule == "mamba2":
        return chunked_recurrence(q, k, v, g, beta, state, cu_seqlens, 0.25, False, False)
    function = flag_gems.chunk_kda if rule == "kda" else flag_gems.chunk_gated_delta_rule
    return function(q, k, v, g, beta, 0.25, state, True, True, cu_seqlens=cu_seqlens)


def stepwise(rule, *inputs, cu_seqlens=None):
    return reference.stepwise(*inputs, cu_seqlens, 0.25, rule != "mamba2", rule != "mamba2")


def in_chunks(rule, *inputs, cu_seqlens=None):
    """The same recurrence, where token by token is too slow."""
    return reference.chunked(*inputs, cu_seqlens, 0.25, rule != "mamba2", rule != "mamba2", 0)[:2]


def with_gradients(function, inputs, dtype=None):
    """The results and every input's gradient, for upstream gradients that each dtype holds exactly."""
    leaves = [each.detach().to(dtype or each.dtype).requires_grad_() for each in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator(flag_gems.device).manual_seed(1)
    upstream = [torch.randint(-64, 65, x.shape, generator=generator, device=x.device).to(x.dtype) / 32 for x in results]
    return [*results, *torch.autograd.grad(results, leaves, upstream)]


def assert_accurate(ours, exact, dtype):
    errors = [float((a.detach() - b.detach()).norm() / b.detach().norm()) for a, b in zip(ours, exact, strict=True)]
    assert all(each <= 2 * TOLERANCES[dtype] for each in errors), " ".join(f"{each:.1e}" for each in errors)


def check(rule, inputs, cu_seqlens=None, repeats=0, recurrence=stepwise):
    ours = with_gradients(lambda *x: chunked(rule, *x, cu_seqlens), inputs)
    exact = with_gradients(lambda *x: recurrence(rule, *x, cu_seqlens=cu_seqlens), inputs, torch.float64)
    assert_accurate(ours, exact, inputs[0].dtype)
    for _ in range(repeats):
        assert all(map(torch.equal, ours, with_gradients(lambda *x: chunked(rule, *x, cu_seqlens), inputs)))


@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("rule", RULES)
def test_gates(rule, gates):
    check(rule, make(rule, torch.bfloat16, 1, 70, (1, 1), (16, 16), gates))


@pytest.mark.gpu
@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("rule", RULES)
def test_gates_at_full_size(rule, gates):
    dims = (128, 64 if rule == "mamba2" else 128)
    check(rule, make(rule, torch.bfloat16, 2, 293, (2, 4), dims, gates), repeats=3)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_long_sequences_fill_the_gpu_and_repeat_their_bits(rule):
    """Only the last head is computed in float64."""
    inputs = make(rule, torch.bfloat16, 2, 8229, (8, 16), (128, 64 if rule == "mamba2" else 128), "usual")
    first = with_gradients(lambda *x: chunked(rule, *x), inputs)
    for _ in range(10):
        assert all(map(torch.equal, first, with_gradients(lambda *x: chunked(rule, *x), inputs)))
    del first

    def last_head(q, k, v, g, beta, state):
        return [x[1:, :, -1:] for x in (q, k, v, g, beta)] + [state[1:, -1:]]

    def ours(*leaves):
        whole = [each.clone() for each in inputs]
        for part, leaf in zip(last_head(*whole), leaves):
            part.copy_(leaf)
        out, final = chunked(rule, *whole)
        return out[1:, :, -1:], final[1:, -1:]

    part = last_head(*inputs)
    exact = with_gradients(lambda *x: in_chunks(rule, *x), part, torch.float64)
    assert_accurate(with_gradients(ours, part), exact, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("dims", [(128, 128), (64, 64), (96, 192), (256, 40)], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_packed_sizes(rule, dims, dtype):
    """The number of heads decides how wide the scans' blocks are."""
    bounds = torch.tensor([0, 1, 64, 64, 193, 257, 300], device=flag_gems.device, dtype=torch.int32)
    for heads in ((1, 1), (12, 24)):
        check(rule, make(rule, dtype, 1, 300, heads, dims, sequences=6), bounds, repeats=2, recurrence=in_chunks)


@pytest.mark.parametrize("rule", RULES)
def test_the_chunked_reference_is_the_recurrence(rule):
    inputs, bounds = make(rule, torch.float64, 1, 80, (1, 2), (4, 3), "mixed", 2), torch.tensor([0, 7, 80])
    ours = with_gradients(lambda *x: in_chunks(rule, *x, cu_seqlens=bounds), inputs, torch.float64)
    torch.testing.assert_close(
        ours, with_gradients(lambda *x: stepwise(rule, *x, cu_seqlens=bounds), inputs, torch.float64)
    )


@pytest.mark.parametrize("rule", ["delta", "kda"])
def test_repeated_keys_padding_and_a_closed_gate(rule):
    inputs = make(rule, torch.float16, 1, 64, (1, 1), (16, 16), "near 1")
    q, k, v, g, beta, _ = inputs
    k.copy_(k[:, :1].clone())
    beta.fill_(1)
    q[:, :3], k[:, :3], g[:, 50] = 0, 0, -math.inf
    v[:, :3] *= 1000
    exact = stepwise(rule, *[each.double() for each in inputs])
    assert_accurate(chunked(rule, *inputs), exact, torch.bfloat16)


def test_a_sequence_is_safe_from_its_neighbours_nan():
    inputs = make("delta", torch.bfloat16, 1, 30, (1, 1), (16, 16), sequences=3)
    for each in inputs[:5]:
        each[:, :10], each[:, 20:] = math.nan, math.nan
    bounds = torch.tensor([0, 10, 20, 30], device=flag_gems.device)
    out, final, *grads, grad_state = with_gradients(lambda *x: chunked("delta", *x, bounds), inputs)
    assert all(each.isfinite().all() for each in (final[1], grad_state[1], *(x[:, 10:20] for x in (out, *grads))))


@pytest.mark.parametrize(
    "rule, more", [("delta", {}), ("kda", {}), ("kda", dict(lower_bound=-5, allow_neg_eigval=True))]
)
def test_decoding_continues_a_prompt(rule, more):
    q, k, v, g, beta, state = make(rule, torch.float32, 2, 7, (1, 2), (16, 8))
    gate = dict(use_gate_in_kernel=True, A_log=wide(2), dt_bias=wide(g[0, 0].numel()), use_beta_sigmoid_in_kernel=True)
    options = dict(use_qk_l2norm_in_kernel=True, output_final_state=True, state_v_first=True, **gate, **more)
    whole = flag_gems.chunk_gated_delta_rule(q, k, v, g, beta, initial_state=state.mT, **options)
    out, state = flag_gems.chunk_gated_delta_rule(
        *(x[:, :4] for x in (q, k, v, g, beta)), initial_state=state.mT, **options
    )
    rest, final = flag_gems.fused_recurrent_gated_delta_rule(
        *(x[:, 4:] for x in (q, k, v, g)), beta=beta[:, 4:], initial_state=state, inplace_final_state=True, **options
    )
    assert final is state
    torch.testing.assert_close((torch.cat([out, rest], 1), final), whole)


def test_second_derivatives_come_from_the_reference():
    def curvature(function, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        grads = torch.autograd.grad(function("delta", *leaves)[0].square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), leaves)

    inputs = make("delta", torch.float32, 1, 3, (1, 1), (16, 16))
    with flag_gems.only_enable(include=[], policy="fastest"):
        assert_accurate(curvature(chunked, torch.float32), curvature(stepwise, torch.float64), torch.float32)


def test_states_in_a_pool():
    q, k, v, g, beta, pool = make("delta", torch.float32, 3, 1, (1, 1), (16, 8), sequences=4)
    expected, rows = pool.clone(), torch.tensor([3, -1, 1], device=flag_gems.device)
    live = [x[::2] for x in (q, k, v, g, beta)]
    wanted, expected[rows[::2]] = stepwise("delta", *live, pool[rows[::2]])
    out, _ = flag_gems.fused_recurrent_gated_delta_rule(
        q, k, v, g, beta=beta, scale=0.25, initial_state=pool, inplace_final_state=True, ssm_state_indices=rows,
        use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    torch.testing.assert_close((out[::2], pool), (wanted, expected))


def test_calls_written_for_flaggems():
    inputs = make("delta", torch.float32, 1, 3, (1, 2), (16, 16))[:5]
    q, k, v, g, beta = (each.transpose(1, 2).contiguous() for each in inputs)
    rule = flag_gems.chunk_gated_delta_rule
    expected = rule(*inputs)[0]
    for out, _ in (
        rule(q, k, v, beta, g, 64),
        rule(q, k, v, g=g, beta=beta, BT=64),
        rule(q, k, v, beta, g, head_first=True),
    ):
        torch.testing.assert_close(out.transpose(1, 2), expected)
    torch.testing.assert_close(rule(*inputs[:3], inputs[4], inputs[3], head_first=False)[0], expected)


def test_calls_that_rely_on_flaggems_defaults_are_refused():
    """On the CPU, where a failed assert leaves the device usable."""
    q, k, v, g, beta = (x.cpu().transpose(1, 2) for x in make("delta", torch.float32, 1, 40, (2, 2), (16, 16))[:5])
    with pytest.raises(ValueError, match="head_first=True"):
        flag_gems.chunk_gated_delta_rule(q, k, v, beta=beta, g=g)
    with pytest.raises(RuntimeError, match="g comes before beta"):
        flag_gems.chunk_gated_delta_rule(*[each[:, :, :8] for each in (q, k, v, beta, g)])


def test_the_recurrent_form_has_gradients():
    def recurrent(q, k, v, g, beta, state):
        options = dict(scale=0.25, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)
        return flag_gems.fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta, **options)

    inputs = make("delta", torch.float32, 1, 3, (1, 1), (16, 16))
    exact = with_gradients(lambda *x: stepwise("delta", *x), inputs, torch.float64)
    assert_accurate(with_gradients(recurrent, inputs), exact, torch.float32)


def test_mamba2_is_its_state_update_repeated():
    inputs = [wide(1, 20, 2, 8), wide(1, 20, 2), -wide(2).exp(), wide(1, 20, 1, 16), wide(1, 20, 1, 16)]
    inputs += [wide(2), wide(1, 20, 2, 8), wide(2), wide(1, 2, 8, 16)]
    seq_idx = (torch.arange(20, device=flag_gems.device) >= 13).int()[None]

    def scan(x, dt, A, B, C, D, z, bias, state):
        options = dict(seq_idx=seq_idx, dt_softplus=True, return_final_states=True)
        return flag_gems.mamba_chunk_scan_combined(x, dt, A, B, C, 256, D, z, bias, state, **options)

    def steps(update, x, dt, A, B, C, D, z, bias, state):
        outs, state = [], state.clone()
        for i in range(20):
            state = state * 0 if i == 13 else state
            token = (x[:, i], dt[:, i, :, None], A[:, None, None], B[:, i], C[:, i], D[:, None], z[:, i], bias[:, None])
            outs.append(update(state, *token, True))
        return torch.stack(outs, 1), state

    exact = with_gradients(lambda *x: steps(reference.selective_state_update, *x), inputs, torch.float64)
    assert_accurate(with_gradients(scan, inputs), exact, torch.float32)
    assert_accurate(steps(flag_gems.selective_state_update, *inputs), exact[:2], torch.float32)


def test_conv1d_in_pieces_is_the_whole():
    def whole(x, weight, bias):
        return F.silu(F.conv1d(x, weight[:, None], bias, padding=3, groups=6)[..., :9])

    def in_pieces(x, weight, bias):
        first, state = flag_gems.causal_conv1d_fn(x[..., :2], weight, bias, return_final_states=True, activation="silu")
        second, state = flag_gems.causal_conv1d_fn(x[..., 2:8], weight, bias, None, state, True, activation="silu")
        last = flag_gems.causal_conv1d_update(x[..., 8], state, weight, bias, "silu")
        return torch.cat([first, second, last[..., None]], 2)

    inputs = [wide(2, 6, 9), wide(6, 4), wide(6)]
    exact = with_gradients(whole, inputs, torch.float64)
    assert_accurate([*with_gradients(in_pieces, inputs), in_pieces(*inputs)], [*exact, exact[0]], torch.float32)


def test_conv1d_keeps_packed_sequences_apart():
    inputs, seq_idx = [wide(1, 70, 6).mT, wide(6, 4)], torch.arange(70, device=flag_gems.device)[None] // 13

    def each_alone(x, weight):
        return torch.cat([F.conv1d(F.pad(each, (3, 0)), weight[:, None], groups=6) for each in x.split(13, 2)], 2)

    ours = with_gradients(lambda *x: flag_gems.causal_conv1d_fn(*x, seq_idx=seq_idx), inputs)
    assert_accurate(ours, with_gradients(each_alone, inputs, torch.float64), torch.float32)


def layer(x, weight, g, beta, gain):
    q, k, v = flag_gems.causal_conv1d_fn(x.mT, weight, activation="silu").mT.unflatten(2, (3, 1, 16)).unbind(2)
    out, _ = flag_gems.chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)
    return flag_gems.gated_rms_norm(out, v, gain)


def test_torch_compile():
    inputs = [wide(1, 5, 48), wide(48, 4), -wide(1, 5, 1).abs(), wide(1, 5, 1).sigmoid(), wide(16)]
    expected = with_gradients(layer, inputs)
    torch.testing.assert_close(
        with_gradients(torch.compile(layer, backend="aot_eager", fullgraph=True), inputs), expected
    )


@pytest.mark.gpu
def test_one_token_in_a_graph():
    def step(x, window, state, ssm):
        q, k, v = flag_gems.causal_conv1d_update(x, window, weight, None, "silu").view(2, 3, 1, 2, 64).unbind(1)
        out, _ = flag_gems.fused_recurrent_gated_delta_rule(
            q, k, v, initial_state=state, inplace_final_state=True, use_qk_l2norm_in_kernel=True
        )
        return flag_gems.selective_state_update(ssm, out[:, 0], v[:, 0], rate, k[:, 0], q[:, 0], dt_softplus=True)

    weight, rate, x = wide(384, 4), -wide(2, 64, 64).abs(), wide(2, 384)
    eager = [wide(2, 384, 4), wide(2, 2, 64, 64), wide(2, 2, 64, 64)]
    step(x, *eager)
    captured, graph = [each.clone() for each in eager], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(x, *captured)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(out, step(x, *eager))


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(beta=lambda x: x[..., :1]), "beta must be"),
        (dict(g=lambda x: x[..., None]), "g must be like beta"),
        (dict(initial_state=lambda x: x.mT), "the state must be"),
        (dict(cu_seqlens=lambda _: torch.tensor([0, 3], device=flag_gems.device)), "batch size must be 1"),
    ],
)
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_bad_calls_say_why(name, change, message):
    names = ("q", "k", "v", "g", "beta", "initial_state")
    arguments = dict(zip(names, make("delta", torch.float32, 2, 3, (1, 2), (16, 8))))
    arguments.update({key: edit(arguments.get(key)) for key, edit in change.items()})
    with pytest.raises(RuntimeError, match=message):
        getattr(flag_gems, name)(**arguments)
