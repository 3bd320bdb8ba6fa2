"""Whatever a step does with logits that are put off, its results are those of real ones."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_efficient.activations.logits.deferred import GradientPassedBy, Logits
from lightning_efficient.activations.logits.head import Head

CLASSES, WIDTH, SAMPLES, LENGTH = 2000, 6, 4, 41  # three chunks


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, CLASSES, bias=False)
        self.temperature, self.prior = (
            nn.Parameter(torch.ones(())),
            nn.Parameter(torch.rand(CLASSES)),
        )
        self.register_buffer("weights", torch.rand(CLASSES))
        self.register_buffer("ids", torch.randint(CLASSES, (SAMPLES, LENGTH)))
        self.register_buffer("mask", torch.rand(SAMPLES, LENGTH) < 0.7)
        self.register_buffer("labels", self.ids.roll(1).masked_fill(~self.mask, -100))

    @property
    def hidden(self):
        return self.table(self.ids).tanh()

    def forward(self):
        return self.head(self.hidden)


def entropy(m, x, labels=None, **options):
    labels = m.labels if labels is None else labels
    return F.cross_entropy(x.reshape(-1, CLASSES), labels.reshape(-1), **options)


def picked(m, x):
    return x.log_softmax(-1).gather(-1, m.ids[..., None]).squeeze(-1)


def preference(m, x):
    chosen, rejected = (picked(m, x) * m.mask).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def frozen(m, _):
    m.head.requires_grad_(False)
    return entropy(m, m() + 2 * m.up(m.down(F.dropout(m.hidden, 0.3))))


def with_reference(m, x):
    with torch.no_grad():
        reference = picked(m, m.hidden @ m.table.weight.T)
    return (picked(m, x) - reference).square().mean()


def changing_its_inputs(m, _):
    hidden, labels, scale = m.hidden + 1, m.labels.clone(), torch.tensor(2.0)
    loss = entropy(m, F.linear(hidden, m.head.weight.detach()) + scale, labels, reduction="none")
    hidden.zero_(), scale.zero_()
    return loss.mean()


def with_moving_teacher(m, x):
    with torch.no_grad():
        taught = F.linear(m.hidden[..., :2], m.up.weight)
        m.up.weight.data *= 0.5
    return (picked(m, x) - picked(m, taught)).square().mean()


def twice(m, x):
    (loss := entropy(m, x)).backward(retain_graph=True)
    return 3 * loss


def second_order(m, x):
    (slope,) = torch.autograd.grad(loss := entropy(m, x), m.table.weight, create_graph=True)
    return loss + slope.square().sum()


CHUNKED = {
    "flat": entropy,
    "sum": lambda m, x: entropy(m, x, reduction="sum") / 7,
    "module": lambda m, x: nn.CrossEntropyLoss()(x.view(-1, x.size(-1)), m.labels.view(-1)),
    "shifted": lambda m, x: entropy(m, x[..., :-1, :].contiguous(), m.labels[:, 1:]),
    "transposed": lambda m, x: F.cross_entropy(x[:, :-1].transpose(1, 2), m.labels[:, 1:]),
    "permuted": lambda m, x: F.cross_entropy(x.permute(1, 2, 0).contiguous(), m.labels.T),
    "temperature": lambda m, x: entropy(m, x / 0.7),
    "learned temperature": lambda m, x: entropy(m, m.temperature.exp() * x + m.prior),
    "soft cap": lambda m, x: entropy(m, 3 * torch.tanh(x / 3)),
    "ignore 0": lambda m, x: entropy(m, x, m.labels.clamp(min=0), ignore_index=0),
    "smoothing": lambda m, x: entropy(m, x, label_smoothing=0.1),
    "class weights": lambda m, x: entropy(m, x, weight=m.weights, label_smoothing=0.2),
    "weighted sum": lambda m, x: entropy(m, x, weight=m.weights, reduction="sum"),
    "no labels": lambda m, x: entropy(m, x, m.labels * 0 - 100).nan_to_num() + m.prior.sum(),
    "masked": lambda m, x: (entropy(m, x, m.ids, reduction="none") * m.mask.flatten()).mean(),
    "selected": lambda m, x: F.cross_entropy(x[m.mask], m.ids[m.mask]),
    "chosen rows": lambda m, x: entropy(m, x[[0, 2, 2], :], m.labels[[0, 2, 2]]),
    "nll": lambda m, x: F.nll_loss(F.log_softmax(x, dim=2).mT, m.labels),
    "preference": preference,
    "gather across": lambda m, x: torch.gather(x.mT.log_softmax(1), 1, m.ids[:, None]).mean(),
    "indexed": lambda m, x: x[0].softmax(1)[torch.arange(LENGTH), m.ids[0] - 9].log().sum(),
    "z-loss": lambda m, x: entropy(m, x) + x.logsumexp(-1).square().mean(),
    "each sample": lambda m, x: sum(map(F.cross_entropy, x, m.labels)),
    "halves": lambda m, x: entropy(m, x.chunk(2)[1], m.labels[2:]),
    "bonus": lambda m, x: (x.softmax(-1) * x.log_softmax(-1)).sum(-1).mean(),
    "accuracy": lambda m, x: entropy(m, x) * (x.detach().argmax(-1) + x.max(2).indices).sum(),
    "top": lambda m, x: x.topk(3).values.sum() * torch.argmax(x, dim=-1, keepdim=True).sum(),
    "tied": lambda m, _: entropy(m, m.hidden @ m.table.weight.T),
    "time steps": lambda m, _: sum(
        F.cross_entropy(m.head(m.hidden[:, at]), m.ids[:, at]) for at in range(5)
    ),
    "frozen with LoRA": frozen,
    "only the head": lambda m, _: entropy(m, m.head(m.hidden.detach())),
    "reference": with_reference,
    "moving teacher": with_moving_teacher,
    "changed inputs": changing_its_inputs,
    "two backward passes": twice,
    "second order": second_order,
}


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, incoming):
        return incoming * 3


class Identity(Doubling):
    @staticmethod
    def forward(ctx, logits):
        return logits


def written(m, x):
    view, halved = x[:, 1:], x / 2
    x[..., 5] = -9
    view.mul_(2)
    return entropy(m, view, m.labels[:, 1:]) + entropy(m, halved) + entropy(m, x)


def written_later(m, x):
    loss = entropy(m, x)
    x /= 3
    return loss + entropy(m, x)


def hooked(m, x):
    x.register_hook(lambda gradient: gradient.clamp(-1e-6, 1e-6))
    return entropy(m, x)


BUILT = {
    "in place": written,
    "in place after a loss": written_later,
    "hook": hooked,
    "function": lambda m, x: entropy(m, Doubling.apply(x / 2)),
    "identity function": lambda m, x: entropy(m, Identity.apply(x)),
    "checkpoint": lambda m, x: checkpoint(entropy, m, x.tanh(), use_reentrant=False),
    "reentrant": lambda m, x: checkpoint(entropy, m, x, use_reentrant=True),
    "soft labels": lambda m, x: F.cross_entropy(x[0], x[1].detach().softmax(1)),
    "some classes": lambda m, x: x[..., :9].square().mean() + x[0, 0, m.ids[0]].sum(),
    "across rows": lambda m, x: entropy(m, x.log_softmax(1) - x.mean(0)),
    "for each row": lambda m, x: entropy(m, x * m.mask[..., None]),
    "other rows": lambda m, x: entropy(m, x[:2] + x[2:], m.labels[2:]),
    "joined": lambda m, x: entropy(m, torch.cat([x[2:], x[:2]])),
    "flattened": lambda m, x: x.view(-1).sin().mean() + x.flatten(1).cos().mean(),
    "values": lambda m, x: entropy(m, x) * x.detach().numpy().max() * len(repr(x.data)),
    "pickle": lambda m, x: entropy(m, x) * pickle.loads(pickle.dumps(x.detach())).sum(),
    "copy": lambda m, x: entropy(m, x) * copy.deepcopy(x.detach()).sum(),
}


def outcome(use, is_on, dtype=torch.float64, autocast=None, scale=1):
    """The loss and the gradients, and whether any logits were built."""
    model = Heads().to(dtype)
    head = Head(model)
    head.is_on = is_on
    with head.deferring(), torch.autocast("cpu", autocast, enabled=bool(autocast)):
        loss = use(model, logits := model())
    with head.deferring():  # as around the parts of a split batch
        torch.autograd.backward(scale * loss)
    assert isinstance(logits, Logits) == is_on
    gradients = {name: x.grad / scale for name, x in model.named_parameters() if x.grad is not None}
    return (loss, gradients), is_on and logits.member.value is not None


@pytest.mark.parametrize("name", [*CHUNKED, *BUILT])
def test_each_use_is_exact(name):
    use = (CHUNKED | BUILT)[name]
    (actual, is_built), (expected, _) = outcome(use, True), outcome(use, False)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)
    assert is_built == (name in BUILT)


STEPS = [
    lambda x, y: (x[:, 1:], y[:, 1:]),
    lambda x, y: (x[None].squeeze(0).transpose(0, 1), y.T),
    lambda x, y: (x.reshape(1, -1, CLASSES), y.reshape(1, -1)),
    lambda x, y: (x[y >= 0][:, None], y[y >= 0][:, None]),
    lambda x, y: (x.split(3)[0].clone(), y[:3]),
    lambda x, y: (1 - x.to(torch.float64).sigmoid() * x, y),
    lambda x, y: (x.mT.log_softmax(1).mT.contiguous(), y),
    lambda x, y: (x + x.detach() ** 2, y),
    lambda x, y: (x.clone().mul_(0.5), y),
    lambda x, y: (x.flip(0), y.flip(0)),
]


def test_generated_chains(request):
    for seed in range(request.config.getoption("--seeds") or 40):
        draw = random.Random(seed)
        chain = draw.choices(STEPS, k=draw.randint(1, 5))
        reductions = draw.choices(["mean", "sum", "none"], k=len(chain))

        steps = list(zip(chain, reductions, strict=True))

        def use(model, x, steps=steps):
            total, labels = 0, model.labels
            for step, reduction in steps:
                x, labels = step(x, labels) if min(labels.shape) > 1 else (x, labels)
                total = total + F.cross_entropy(x.mT, labels, reduction=reduction).square().sum()
            return total

        torch.testing.assert_close(
            outcome(use, True)[0], outcome(use, False)[0], rtol=1e-9, atol=1e-9
        )


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["flat", "soft cap", "masked", "frozen with LoRA"])
def test_autocast_is_no_further_from_the_truth(name, autocast):
    def error(is_on):
        (loss, gradients), is_built = outcome(CHUNKED[name], is_on, torch.float32, autocast, 1024)
        assert (loss.dtype, is_built) == (torch.float32, False)
        return sum((gradients[key] - x).norm() / x.norm() for key, x in true.items())

    true = outcome(CHUNKED[name], False, torch.float32)[0][1]
    assert 0 < error(True) < 1.3 * error(False)


def test_logits_that_outlive_a_step_of_the_weights_keep_their_values():
    head = Head(model := Heads())
    head.is_on, expected = True, model().detach()
    with head.deferring():
        logits = model().detach()
    model.head.weight.data.zero_(), model.head.bias.data.zero_()
    assert logits.argmax(-1).equal(expected.argmax(-1))
    torch.testing.assert_close(logits.cumsum(0), expected.cumsum(0))


@pytest.mark.parametrize(
    "ask", [lambda _, x: x.retain_grad(), lambda loss, x: torch.autograd.grad(loss, [x])]
)
def test_their_gradient_is_refused_once_a_loss_has_gone_around_them(ask):
    with pytest.raises(GradientPassedBy, match="before the loss"):
        outcome(lambda m, x: ask(entropy(m, x), x), True)


def test_a_write_that_a_function_would_miss_is_refused():
    def use(model, x):
        x.div_(2)
        return entropy(model, Doubling.apply(x))

    with pytest.raises(RuntimeError, match=r"logits = logits\.div_"):
        outcome(use, True)
    outcome(lambda m, x: entropy(m, Doubling.apply(x.div_(2))), True)
