"""A step that does not add up sees the whole batch, and its modules run in parts."""

import copy
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_efficient as le
from benchmarks.activation_referee import peak_bytes
from tests.accumulation.regression import fit
from tests.accumulation.splitting.steps import (
    WIDTH,
    Rows,
    Step,
    assert_alike,
    assert_exact,
    batches,
    contrast,
    encoder,
    entropy,
    info_nce,
    sees_whole,
    train,
)
from tests.accumulation.splitting.test_losses import JoinsInBackward, mixup
from tests.simulated_device import make_simulated_trainer
from tests.trainers import loader


@dataclass
class Encoded:
    pooled: torch.Tensor
    layers: tuple
    scale: torch.Tensor
    labels: torch.Tensor
    kind: str = "text"


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = encoder(), nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, features, *, mask, table, names, shift=0):
        tokens = self.net(features["tokens"] + shift) @ table
        pooled = (tokens * mask[..., None]).sum(1) + tokens.new_tensor([*map(len, names)])[:, None]
        return Encoded(pooled, (tokens.transpose(0, 1), None), self.scale.exp(), pooled.argmax(1))


def structured(model, batch):
    """In a batch of 6, the table has as many rows as there are samples."""
    table = model.two[0].weight[:WIDTH].tanh()
    names = ["a" * label for label in batch["y"].tolist()]
    features = {"tokens": model.two(batch["tokens"])}
    out = model.net(features, mask=batch["mask"], table=table, names=names, shift=1)
    assert (out.kind, out.labels.requires_grad) == ("text", False)
    return out.scale * contrast(out.pooled, out.layers[0][0]) + F.cross_entropy(
        out.pooled, out.labels
    )


class Filling(nn.Module):
    """It writes into its argument, as a sentence-transformers model does."""

    def __init__(self):
        super().__init__()
        self.net = encoder()

    def forward(self, features):
        features["code"] = self.net(features["x"])
        return features


def filled(model, batch):
    first = {"x": batch["x"]}
    model.net(first)
    return contrast(first["code"], model.net({"x": batch["other"]})["code"])


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = encoder(), encoder()

    def forward(self, text, image):
        text, image = self.text(text), self.image(image)
        return {"loss": contrast(text, image), "scores": text @ image.T}


class Stashing(nn.Module):
    """It leaves a term in an attribute, or has one join in backward, as routers of experts do."""

    def __init__(self, way):
        super().__init__()
        self.net, self.way, self.term = encoder(), way, 0

    def forward(self, x):
        x = self.net(x)
        if self.way == "backward":
            return JoinsInBackward.apply(x, x.square().mean())
        self.term = {"rows": x, "detached": x.detach(), "weights": self.net[0].bias + 1}[self.way]
        return x


def stashed(model, batch):
    return info_nce(model, batch) * (1 + torch.as_tensor(model.net.term).square().mean())


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.prompt = encoder(), None

    def forward(self, x):
        return self.net(x + self.prompt)


def prompted(model, batch):
    model.net.prompt = model.two(batch["other"]).mean(0)
    return info_nce(model, batch)


def hooked(model, batch):
    seen = []
    with model.net[1].register_forward_hook(lambda *call: seen.append(call[2])):
        loss = info_nce(model, batch)
    return loss + contrast(*seen)


def adversarial(model, batch):
    x = batch["x"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(contrast(model.net(x), batch["other"]), x)
    return info_nce(model, batch | {"x": batch["x"] + slope})


def with_teacher(model, batch):
    with torch.no_grad():
        keys = model.two(batch["other"])
    return contrast(model.net(batch["x"]), keys)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, 0).double()
        self.net = encoder()

    def forward(self, tokens, padding):
        return self.layer(self.net(tokens), src_key_padding_mask=padding)


def time_first(model, batch):
    padding = ~batch["mask"].index_fill(1, torch.tensor(0), True)
    return contrast(*model.net(batch["tokens"].transpose(0, 1), padding)[:2])


class Trimming(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = encoder()

    def forward(self, tokens, mask):
        return self.net(tokens[:, : max(mask.sum(1).max(), 1)])


def in_checkpoint(reentrant):
    def loss(model, batch):
        x = batch["x"].clone().requires_grad_()
        return contrast(checkpoint(model.net, x, use_reentrant=reentrant), batch["other"])

    return loss


def nested(*layers):
    return nn.Sequential(encoder(), *layers).double()


MODELS = {
    "two towers": lambda: Step(
        lambda m, b: contrast(m.net(b["x"]), m.two(b["other"])), net=encoder(), two=encoder()
    ),
    "its own output": lambda: Step(lambda m, b: contrast(m.net(m.net(b["x"])), b["other"])),
    "views together": lambda: Step(
        lambda m, b: contrast(*m.net(torch.cat([b["x"], b["other"]])).chunk(2))
    ),
    "structures": lambda: Step(structured, net=Structured(), two=encoder()),
    "filled argument": lambda: Step(filled, net=Filling()),
    "loss in the model": lambda: Step(
        lambda m, b: m.net(b["x"], b["other"])["loss"], net=WithLoss()
    ),
    "stashed rows": lambda: Step(stashed, net=Stashing("rows")),
    "stashed without graph": lambda: Step(stashed, net=Stashing("detached")),
    "stashed weights": lambda: Step(stashed, net=Stashing("weights")),
    "joins in backward": lambda: Step(entropy, net=Stashing("backward")),
    "graph in an attribute": lambda: Step(prompted, net=Prompted(), two=encoder()),
    "hook": lambda: Step(hooked, net=nested(nn.Tanh())),
    "gradient in the step": lambda: Step(adversarial),
    "teacher": lambda: Step(with_teacher, net=encoder(), two=encoder()),
    "time first": lambda: Step(time_first, net=TimeFirst()),
    "batch norm in the head": lambda: Step(info_nce, net=nested(nn.BatchNorm1d(WIDTH))),
    "spectral norm": lambda: Step(
        info_nce, net=nested(nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)))
    ),
    "trimmed": lambda: Step(
        lambda m, b: contrast(m.net(b["tokens"], b["mask"]).mean(1), b["x"]), net=Trimming()
    ),
    "checkpoint": lambda: Step(in_checkpoint(False)),
    "reentrant checkpoint": lambda: Step(in_checkpoint(True)),
    "lazy": lambda: Step(info_nce, net=nn.Sequential(nn.LazyLinear(WIDTH), encoder()).double()),
}


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", MODELS)
def test_models_and_steps(name, size):
    model = assert_exact(MODELS[name](), batches(WIDTH, 11, 8), size)
    assert sees_whole(model)
    rows = {"time first": 4, "views together": 6}  # of the time, and of three samples in a check
    assert Rows.most <= rows.get(name, 3)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_batch_with_time_first():
    def loss(model, batch):
        return model.net(batch["tokens"], None).square().mean()

    data = [{"tokens": x["tokens"], "y": x["y"]} for x in batches(7, 9)]  # of 4 samples
    assert_exact(Step(loss, net=TimeFirst()), data, 2)


def norms():
    layers = (
        x for _ in range(5) for x in (nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU())
    )
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("size", [1, 4])
def test_batch_norm_all_through_a_model_is_refused_by_name(size):
    model = Step(entropy, net=norms())
    with pytest.raises(
        ValueError, match=r"`net\.1`, a BatchNorm1d, mixes.*Checkpointing.*exact=False"
    ):
        train(model, batches(8), size)
    assert_exact(model, batches(size + 1), size + 1)
    assert_exact(model, batches(8), "auto")
    assert not sees_whole(assert_exact(model.eval(), batches(8), size))


@pytest.mark.parametrize("loss", [entropy, info_nce])
def test_a_module_that_begins_to_mix_is_no_longer_cut(loss):
    class Centring(nn.Module):
        factor = 0.0

        def forward(self, x):
            return x - self.factor * x.mean(0)

    def late(model, batch):
        model.net[1].factor = 1e-3 * (model.global_step >= 3)
        return loss(model, batch)

    assert_exact(Step(late, net=nested(Centring())), batches(*[8] * 5), 4)


def test_a_step_without_modules_is_refused():
    model = Step(lambda m, b: contrast(b["x"] @ m.net[0].weight[:WIDTH], b["other"]))
    with pytest.raises(ValueError, match=r"does not add up.*calls no module.*split=lambda"):
        train(model, batches(8), 4)


def test_a_second_derivative_through_parts_is_refused():
    def loss(model, batch):
        x = batch["x"].clone().requires_grad_()
        value = contrast(model.net(x), batch["other"])
        return value + torch.autograd.grad(value, x, create_graph=True)[0].square().sum()

    with pytest.raises(RuntimeError, match=r"`net` runs in parts.*create_graph"):
        train(Step(loss), batches(8), 4)


def by_hand(size):
    """What the parts would give if each kept its graph, with the same masks of dropout."""

    def loss(model, batch):
        return contrast(
            *(torch.cat([*map(model.net, batch[x].split(size))]) for x in ("x", "other"))
        )

    return loss


class Blocks(nn.Sequential):
    def __init__(self):
        super().__init__(*(encoder(nn.Dropout(0.3), watched=False) for _ in range(3)))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "scaled"])
def test_dropout_autocast_loss_scaling_and_recomputation(precision, recomputes, device):
    def run(loss, size):
        settings = {"precision": precision}
        if precision == "scaled":
            settings = {"plugins": le.LossScalingPrecision(init_scale=256, growth_interval=1)}
        pieces = [le.ActivationCheckpointing()] * recomputes
        model = Step(loss, net=net).float()
        return train(model, data, size, *pieces, length=2, accelerator=device, **settings)

    net, data = Blocks(), batches(8, 8, 12, 8, dtype=torch.float32)
    parts, whole = run(info_nce, 4), run(by_hand(4), None)
    # Autocast keeps one copy of a weight, and adds its gradients in half precision.
    tolerance = {"32-true": 1e-5, "scaled": 3e-3, "bf16-mixed": 2e-2}[precision]
    assert len(parts.gradients) == 2
    for own, true in zip(parts.gradients, whole.gradients, strict=True):
        own, true = (torch.cat([x.flatten() for x in each.values()]) for each in (own, true))
        assert (own - true).norm() < tolerance * true.norm()


def test_parts_inside_a_recomputed_block():
    def block():
        return nested(nn.BatchNorm1d(WIDTH))

    model = Step(info_nce, net=nn.Sequential(block(), block()))
    assert_exact(model, batches(8, 8), 3, le.ActivationCheckpointing(["net.0", "net.1"]))


def test_a_module_that_differs_in_its_second_run_is_refused():
    class Hiding(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 + torch.is_grad_enabled())

    with pytest.raises(RuntimeError, match="`net` gave other results"):
        train(Step(info_nce, net=Hiding(WIDTH, WIDTH).double()), batches(8), 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own
@pytest.mark.parametrize("what", ["module", "step"])
@pytest.mark.parametrize("loss", [entropy, info_nce])
def test_compiled_code_is_exact_and_is_not_compiled_for_each_batch(loss, what):
    def count(graph, inputs):
        compiled_at.append(model.global_step)
        return graph

    torch.compiler.reset()
    model, compiled_at, data = Step(loss, net=encoder(watched=False)), [], batches(*[8] * 5)
    whole = train(model, data, None)
    if what == "module":
        model.net.compile(backend=count)
    else:
        model.loss_of = torch.compile(loss, backend=count)
    fit(model, data, le.GradientAccumulator(micro_batch_size=4))
    assert_alike(model, whole)
    assert set(compiled_at) == {0}


def test_a_hugging_face_model_that_contrasts_two_towers_itself():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2}
    text = sizes | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 8, "pad_token_id": 1}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=sizes | {"image_size": 4, "patch_size": 2}, projection_dim=4
    )
    net = transformers.CLIPModel(config).double()
    for tower in net.text_model, net.vision_model:
        tower.encoder.layers[0].mlp.register_forward_pre_hook(Rows())

    def loss(model, batch):
        return model.net(batch["y"], batch["pixels"], batch["mask"], return_loss=True).loss

    data = [
        {"y": torch.randint(9, (9, 5)), "pixels": torch.randn(9, 3, 4, 4).double()}
        | {"mask": torch.arange(5) <= torch.randint(5, (9, 1))}
        for _ in range(2)
    ]
    assert_exact(Step(loss, net=net.train()), data, 3)
    assert Rows.most == 3


def wide():
    def loss(model, batch):
        return contrast(*(model.net(batch["tokens"] + x).mean(1) for x in (0, 1)))

    blocks = (
        nn.Sequential(nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, WIDTH)) for _ in range(6)
    )
    return Step(loss, net=nn.Sequential(*blocks)), batches(128, 128, dtype=torch.float32)


def test_memory_is_that_of_one_part_of_one_call():
    model, data = wide()
    whole, parts = (peak_bytes(lambda: train(model, data, size)) for size in (None, 16))  # noqa: B023
    assert parts < 0.11 * whole


def gathering(model, batch):
    keys = model.all_gather(model.net(batch["other"]), sync_grads=True).flatten(0, 1)
    own = torch.arange(len(batch["y"])) + model.global_rank * len(batch["y"])
    labels = own.masked_fill(batch["y"] == 0, -100)  # so the ranks' losses weigh differently
    return F.cross_entropy(model.net(batch["x"]) @ keys.T, labels)


def gather_on_ranks(sizes, length, compresses):
    warnings.filterwarnings("ignore", ".*all_gather is deprecated")  # which Lightning calls
    rank = dist.get_rank()
    torch.manual_seed(0)
    model, data = Step(gathering), batches(8, 8, 8, seed=rank)

    def run(size):
        pieces = [le.GradientCompression(measure_link=False)] * compresses
        return train(model, data, size, *pieces, length=length)

    parts = run(sizes[rank])
    assert Rows.most == min(sizes[rank], 8)
    if compresses:
        assert_alike(parts, run(None), 1e-6)
    return parts.gradients[0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("sizes", "length", "compresses"), [((3, 8), 2, False), ((2, 3), 1, False), ((3, 3), 1, True)]
)
def test_all_gather_with_gradients(ranks, sizes, length, compresses):
    first, second = ranks(2).run(gather_on_ranks, sizes, length, compresses)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.manual_seed(0)
    model, total, count = Step(None), 0, 0
    for pair in [*zip(batches(8, 8, 8), batches(8, 8, 8, seed=1), strict=True)][:length]:
        x, other, y = (torch.cat([each[name] for each in pair]) for name in ("x", "other", "y"))
        labels = torch.arange(16).masked_fill(y == 0, -100)
        total += F.cross_entropy(model.net(x) @ model.net(other).T, labels, reduction="sum")
        count += (y != 0).sum()
    (total / count).backward()
    if not compresses:
        true = {name: x.grad for name, x in model.named_parameters()}
        torch.testing.assert_close(first, true, rtol=1e-9, atol=1e-12)


def one_rank_finds_out(ddp):
    def loss(model, batch):
        return (mixup if model.global_rank and model.global_step >= 2 else entropy)(model, batch)

    torch.manual_seed(0)
    model = assert_exact(Step(loss), batches(*[8] * 5, seed=dist.get_rank()), 4, ddp=ddp)
    with pytest.raises(ValueError, match=["Another rank", "mixes"][dist.get_rank()]):
        train(Step(entropy, net=norms()), batches(4 + 4 * dist.get_rank()), 4, ddp=ddp)
    return [sees_whole(model, step) for step in range(5)]


@pytest.mark.parametrize(
    "ddp", [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}]
)
def test_ranks_agree_on_what_one_has_found(ranks, ddp):
    first, second = ranks(2).run(one_rank_finds_out, ddp)
    assert (first, second) == ([False] * 3 + [True] * 2, [False] * 2 + [True] * 3)


def on_another_device():
    for loss in entropy, info_nce:
        torch.manual_seed(0)
        model = Step(loss, net=Blocks().eval()).float()
        data, trained = batches(8, 8, dtype=torch.float32), []
        for size in None, 3:
            trainer = make_simulated_trainer(
                callbacks=[le.GradientAccumulator(micro_batch_size=size)]
            )
            trainer.fit(own := copy.deepcopy(model), loader(data))
            trained.append({name: x.cpu() for name, x in own.state_dict().items()})
        torch.testing.assert_close(*trained)
        assert sees_whole(own) == (loss is info_nce)


@pytest.mark.slow
def test_both_ways_on_another_device(simulated):
    simulated(1).run(on_another_device)
