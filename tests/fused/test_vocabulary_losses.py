"""Log-probabilities and divergences from hidden states, against formulas on the whole logits."""

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.harness.tensors import Tensors

t = Tensors(flag_gems.device, torch.float32)
CLASSES = 43


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def head(hidden=8, trains=True):
    return t(2, 4, hidden, grad=True), t(CLASSES, hidden, grad=trains), t(CLASSES, grad=trains)


def targets():
    return t.indices(CLASSES, 2, 4).index_fill(1, t.indices(1, 1), -100)


def with_gradients(results, leaves, **options):
    torch.manual_seed(1)
    grads = [torch.randn(each.shape, device=each.device) for each in results]
    return [*results, *torch.autograd.grad(results, [each for each in leaves if each.requires_grad], grads, **options)]


def assert_agree(ours, theirs, tolerance=1e-5):
    for a, b in zip(ours, theirs, strict=True):
        assert a.shape == b.shape and (a - b).norm() <= tolerance * b.norm()


def eager_statistics(logits, target):
    distribution, counted = torch.distributions.Categorical(logits=logits), target != -100
    results = distribution.log_prob(target * counted), distribution.entropy(), logits.logsumexp(-1)
    return [each * counted for each in results]


def eager_divergence(student, teacher, beta):
    def kl(p, q):
        return (p * (p.log() - q.log())).sum(-1)

    p, q = student.softmax(-1), teacher.softmax(-1)
    m = (1 - beta) * p + beta * q
    return kl(q, p) if beta == 0 else kl(p, q) if beta == 1 else beta * kl(q, m) + (1 - beta) * kl(p, m)


@pytest.mark.parametrize("trains, used", [(True, slice(3)), (True, slice(1, 2)), (False, slice(1)), (False, slice(3))])
def test_log_probs(trains, used):
    (x, w, b), y = head(trains=trains), targets()
    ours = flag_gems.fused_linear_log_probs(x, w, y, b, temperature=0.7, logit_scale=0.5, softcap=4.0, chunk_size=4)
    logits = (F.linear(x, w, b) * 0.5 / 4).tanh() * 4 / 0.7
    assert_agree(*[with_gradients(each[used], (x, w, b)) for each in (ours, eager_statistics(logits, y))])
    assert torch.equal(ours.top_token, logits.argmax(-1).where(y != -100, -1))
    assert ("flag_gems::linear_log_probs_backward" in flag_gems.stats()) == (trains or used != slice(1))
    assert not any(each.stock for each in flag_gems.stats().values())


@pytest.mark.parametrize("kept_tokens", [2, 7, 100])
def test_kept_logits_survive_a_backward_pass(kept_tokens):
    (x, w, b), y = head(), targets()
    ours = flag_gems.fused_linear_log_probs(x, w, y, b, chunk_size=3, kept_tokens=kept_tokens)[:3]
    expected = with_gradients(eager_statistics(F.linear(x, w, b), y), (x, w, b))
    for _ in range(2):
        assert_agree(with_gradients(ours, (x, w, b), retain_graph=True), expected)


def eager_dpo(x, w, y, reference, b=None):
    log_probs = eager_statistics((F.linear(x, w, b) / 8).tanh() * 4, y)[0]
    chosen, rejected = ((log_probs - reference) * (y != -100)).sum(1).chunk(2)
    return -F.logsigmoid(0.3 * (chosen - rejected)).mean(), log_probs


def dpo_operands(trains=True):
    """Of three pairs, one is all prompt."""
    y = t.indices(CLASSES, 6, 4)
    y[:2, 0] = y[2::3] = -100
    return t(6, 4, 8, grad=True), t(CLASSES, 8, grad=trains), y, t(6, 4) - 4


DPO = dict(beta=0.3, logit_scale=0.5, softcap=4.0)


@pytest.mark.parametrize(
    "chunk_size, trains, has_bias",
    [(3, True, False), (20, True, False), (3, False, False), (3, True, True), (None, True, False)],
)
def test_dpo(chunk_size, trains, has_bias):
    operands = *dpo_operands(trains), *[t(CLASSES, grad=True)] * has_bias
    ours, expected = flag_gems.fused_linear_dpo_loss(*operands, chunk_size=chunk_size, **DPO), eager_dpo(*operands)
    assert_agree(*[[each[1], *with_gradients(each[:1], operands)] for each in (ours, expected)])
    assert ("flag_gems::linear_log_probs" in flag_gems.stats()) == (not trains or has_bias or not chunk_size)


def test_dpo_has_second_derivatives_and_rejects_an_odd_batch():
    operands = dpo_operands()

    def second(loss):
        return with_gradients(with_gradients([loss], operands, create_graph=True)[1:], operands)

    ours = flag_gems.fused_linear_dpo_loss(*operands, chunk_size=3, **DPO).loss
    assert_agree(second(ours), second(eager_dpo(*operands)[0]), 1e-4)
    with pytest.raises(ValueError, match="2 \\* pairs"):
        flag_gems.fused_linear_dpo_loss(operands[0][:3], operands[1], operands[2][:3], operands[3][:3])


def test_dpo_of_no_tokens_has_no_gradient():
    x, w, y, reference = dpo_operands()
    loss = flag_gems.fused_linear_dpo_loss(x, w, torch.full_like(y, -100), reference, chunk_size=3).loss
    assert loss.item() == pytest.approx(0.693147) and not any(each.any() for each in torch.autograd.grad(loss, (x, w)))


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_divergence(beta):
    (x, w, b), teacher, mask = head(), head(16), targets() != -100
    options = dict(beta=beta, mask=mask, temperature=2.0, softcap=4.0, teacher_logit_scale=0.5, chunk_size=4)
    ours = flag_gems.fused_linear_divergence(x, w, *teacher[:2], b, teacher[2], **options)
    logits = (F.linear(x, w, b) / 4).tanh() * 2
    expected = eager_divergence(logits, F.linear(*teacher) / 4, beta) * mask
    assert_agree(with_gradients([ours.divergence], (x, w, b)), with_gradients([expected], (x, w, b)))
    assert_agree([ours.entropy], [torch.distributions.Categorical(logits=logits).entropy() * mask])
    assert not any(each.stock for each in flag_gems.stats().values())


def both(x, w, b, teacher_x, teacher_w, y):
    divergence = flag_gems.fused_linear_divergence(x, w, teacher_x, teacher_w, b, beta=0.5, mask=y >= 0).divergence
    return [*flag_gems.fused_linear_log_probs(x, w, y, b, kept_tokens=2)[:3], divergence]


def eager_both(x, w, b, teacher_x, teacher_w, y):
    logits = F.linear(x, w, b)
    return [*eager_statistics(logits, y), eager_divergence(logits, F.linear(teacher_x, teacher_w), 0.5) * (y >= 0)]


def operands():
    return *head(), t(2, 4, 16), t(CLASSES, 16) / 4, targets()


def test_compiled_and_under_autocast(device):
    arguments = operands()
    expected = with_gradients(eager_both(*arguments), arguments)
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_agree(with_gradients(compiled(*arguments), arguments), expected)
    with torch.autocast(device, torch.bfloat16):
        results = both(*arguments)
    assert_agree(with_gradients(results, arguments), expected, 0.03)


def test_second_derivatives():
    arguments = operands()

    def penalty(fn):
        first = with_gradients(fn(*arguments), arguments, create_graph=True)[4:]
        return torch.autograd.grad(sum(each.square().sum() for each in first), arguments[:3])

    assert_agree(penalty(both), penalty(eager_both), 1e-4)


@pytest.mark.parametrize("ignored", [slice(1), slice(4)])
def test_ignored_tokens_are_never_read(ignored):
    arguments = x, *_, y = operands()
    y[:, ignored] = -100
    expected = with_gradients(eager_both(*arguments), arguments)
    with torch.no_grad():
        x[:, ignored] = torch.nan
    assert_agree(with_gradients(both(*arguments), arguments), expected)


def test_a_softmax_in_several_chunks_of_large_logits():
    x, w, y = t(3, 8, grad=True), t(9000, 8) * 4, t.indices(9000, 3)
    b = t(9000) - 1000
    ours = flag_gems.fused_linear_log_probs(x, w, y, b, ignore_index=None, chunk_size=1)
    expected = eager_statistics(F.linear(x, w, b).double(), y)
    assert_agree(with_gradients(ours[:3], [x]), with_gradients(expected, [x]), 1e-4)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x, w, y: flag_gems.fused_linear_log_probs(x, w, y, temperature=0), "temperature"),
        (lambda x, w, y: flag_gems.fused_linear_log_probs(x, w, y[0]), "does not fit"),
        (lambda x, w, y: flag_gems.fused_linear_log_probs(x, w, y, softcap=0.0), "softcap"),
        (lambda x, w, y: flag_gems.fused_linear_divergence(x, w, x, w, beta=2), "beta"),
        (lambda x, w, y: flag_gems.fused_linear_divergence(x, w, x, w[1:]), "same vocabulary"),
        (lambda x, w, y: flag_gems.fused_linear_divergence(x, w, x[0], w), "tokens"),
    ],
)
def test_invalid_calls(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(*head()[:2], targets())


@pytest.mark.gpu
def test_in_a_cuda_graph():
    arguments, graph = operands(), torch.cuda.CUDAGraph()

    def step(fn):
        leaves = [each.detach().requires_grad_() for each in arguments[:3]]
        results = fn(*leaves, *arguments[3:])
        return [*results, *torch.autograd.grad(sum(results).sum(), leaves)]

    step(both)
    with torch.cuda.graph(graph):
        captured = step(both)
    arguments[-1].copy_(targets().flip(1))
    graph.replay()
    assert_agree(captured, step(eager_both))
