"""Random training runs, and their true result, worked out in float64 without the package."""

import collections
import itertools
import math
import random
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import nn

from lightning_efficient import FixedThreshold
from tests.stack import PIECES
from tests.trainers import NAMESPACES

SUBSETS = [names for size in range(4, -1, -1) for names in itertools.combinations(PIECES, size)]
EPOCHS, MOST_RANKS, INITIAL_SCALE = 2, 3, 256.0
OVERFLOWS = {"infinite input", "infinite gradient"}
OUT_OF_MEMORY = {"no memory in forward", "no memory in backward"}
MOST_ROWS = 30  # that fit when memory is short
# Lossy compression resumes a window that uses a parameter only before that.
RARE_SEEDS = {247, 273}
LOSSLESS = {"threshold": FixedThreshold(0), "encoding": "float32"}
SIGNALS, PLACES = ("SIGTERM", "SIGUSR1"), ("forward", "backward", "end")
COUNTS = "total_steps", "skipped_steps", "loss_scale"


def seed_the_cpu(seed):
    """``torch.manual_seed`` takes milliseconds: it formats a traceback for each absent device."""
    torch.default_generator.manual_seed(int(seed))


@dataclass(frozen=True)
class Scenario:
    """Batches are numbered through the epochs. ``events`` maps (batch, rank) to what happens."""

    seed: int
    pieces: tuple[str, ...]
    namespace: str
    batches_per_epoch: int
    window: int
    weighted: bool
    normalize: bool
    clip: float | None
    validate_every: int
    hysteresis: int
    growth_interval: int
    activations: dict
    lossless: bool
    bucket_views: bool
    events: dict[tuple[int, int], set[str]]
    saves: set[int]  # the run saves after these batches, and goes on
    legs: list[tuple[int, int]]  # (last batch, ranks): each leg resumes from the one before
    micro_batch_size: int | str | None = None
    # How legs end, by their last batch: a signal, and where it finds the ranks. Others just save.
    signals: dict[int, tuple[str, str]] = field(default_factory=dict)

    most_ranks = MOST_RANKS

    @property
    def is_exact(self):
        """Whether the network's parts add up. The others split only with ``exact=False``."""
        return bool(self.micro_batch_size) and self.seed % 3 == 0

    def ranks_at(self, batch):
        return next(ranks for last, ranks in self.legs if batch <= last)

    def scaling(self):
        pace = {"hysteresis": self.hysteresis, "growth_interval": self.growth_interval}
        return {"init_scale": INITIAL_SCALE, "min_scale": 2**-20, **pace}

    def windows(self):
        for start in range(0, EPOCHS * self.batches_per_epoch, self.batches_per_epoch):
            epoch = range(start, start + self.batches_per_epoch)
            yield from (epoch[i : i + self.window] for i in range(0, len(epoch), self.window))

    def rows(self, drawn):
        """BatchNorm needs a few rows in every part."""
        return 16 * math.ceil(drawn / 16) if self.micro_batch_size else drawn

    def is_defined(self, name):
        """Whether this entry of the model's final state can be predicted."""
        return not ("updates" in self.pieces and "running_" in name)

    def micro_batch(self, batch, rank):
        events = self.events.get((batch, rank), set())
        seed = 1000 * self.seed + MOST_RANKS * batch + rank
        seed_the_cpu(seed)
        rows = self.rows(int(torch.randint(40, 80, ())))
        inputs, labels = torch.randn(rows, 4), torch.randint(4, (rows,))
        labels[: rows if "zero weight" in events else int(torch.randint(rows, ()))] = -100
        if "infinite input" in events:
            inputs[-1] = torch.inf
        return {
            "seed": seed,
            "inputs": inputs,
            "labels": labels,
            "use_expert": "unused parameter" not in events,
            "gradient_factor": torch.inf if "infinite gradient" in events else 1.0,
            "has_loss": "no loss" not in events,
            "fails": min(OUT_OF_MEMORY & events, default=None),
        }

    def part_sizes(self):
        """The limit on the parts of each (batch, rank). "auto" halves it until no part fails."""
        sizes, is_automatic = {}, self.micro_batch_size == "auto"
        limits = [math.inf if is_automatic else self.micro_batch_size or math.inf]
        limits *= self.most_ranks
        for batch in range(EPOCHS * self.batches_per_epoch):
            for rank in range(self.ranks_at(batch)):
                data = self.micro_batch(batch, rank)
                while any(map(runs_out_of_memory, parts := parts_of(data, limits[rank]))):
                    limits[rank] = math.ceil(len(parts[0]["labels"]) / 2)
                sizes[batch, rank] = limits[rank]
            if batch in self.saves or batch in dict(self.legs):
                limits = [min(limits)] * len(limits)
        return sizes


def parts_of(data, size):
    size = min(size, len(data["labels"]))
    number = math.ceil(len(data["labels"]) / size)
    pairs = zip(*(data[name].tensor_split(number) for name in ("inputs", "labels")), strict=True)
    return [data | {"inputs": inputs, "labels": labels} for inputs, labels in pairs]


def runs_out_of_memory(part):
    has_backward = part["has_loss"] and (part["labels"] != -100).any()
    phases = OUT_OF_MEMORY if has_backward else {"no memory in forward"}
    return len(part["labels"]) > MOST_ROWS and part["fails"] in phases


def draw_scenario(seed, splits=True):
    """Even seeds have all four pieces, and odd ones go through the other subsets."""
    draw = random.Random(seed)
    pieces = SUBSETS[1 + seed // 2 % (len(SUBSETS) - 1)] if seed % 2 else PIECES
    accumulates = "accumulation" in pieces
    length, window = draw.randint(5, 8), draw.randint(1, 4 if accumulates else 2)
    weighted = accumulates and draw.random() < 0.7
    lossless = "compression" not in pieces or draw.random() < 0.5
    batches = range(EPOCHS * length)

    events = {}
    chances = {"unused parameter": 0.7, "zero weight": 0.25 * weighted}
    chances |= dict.fromkeys(sorted(OVERFLOWS), 0.08 * ("precision" in pieces))
    for batch, (event, chance) in itertools.product(batches, chances.items()):
        if draw.random() < chance:
            some = draw.sample(range(MOST_RANKS), draw.choice([1, 2, MOST_RANKS, MOST_RANKS]))
            for rank in some:
                happens = events.setdefault((batch, rank), set())
                if "zero weight" not in happens:
                    happens.add(event)

    # Lightning's own accumulation loses an open window, so it stops only between windows.
    stops = [b for b in batches[:-1] if accumulates or (b % length + 1) % window == 0]
    lasts = [*sorted(draw.sample(stops, draw.randint(1, 2))), batches[-1]]
    if lasts[0] == length - 1:  # Lightning then miscounts epochs, and a second resume repeats one
        del lasts[1:-1]
    scenario = Scenario(
        seed=seed,
        pieces=pieces,
        namespace=draw.choice(NAMESPACES),
        batches_per_epoch=length,
        window=window,
        weighted=weighted,
        normalize=not accumulates or draw.random() < 0.8,
        clip=draw.choice([None, 0.3]) if lossless else None,
        validate_every=draw.randint(1, length),
        hysteresis=draw.randint(1, 2),
        growth_interval=draw.randint(1, 4),
        activations=draw.choice([{}, {"measure": True}, {"memory_budget": "90%"}]),
        lossless=lossless,
        bucket_views=draw.random() < 0.5,
        events=events,
        saves=set(draw.sample(batches, 2)),
        legs=[(last, draw.choice([1, 2, 2, 3])) for last in lasts],
    )
    has_parts = splits and accumulates and seed not in RARE_SEEDS
    scenario = with_parts_and_gaps(scenario, draw) if has_parts else scenario
    endings = [None, *itertools.product(SIGNALS, PLACES)] if pieces else [None]
    signals = {last: ending for last in lasts[:-1] if (ending := draw.choice(endings))}
    return replace(scenario, signals=signals)


def draw_with_updates(seed):
    """Local steps that are exchanged at once and whole equal dense ones, if all is linear."""
    base = draw_scenario(seed, splits=False)
    return replace(
        base,
        pieces=(*(name for name in base.pieces if name != "compression"), "updates"),
        events={place: events & {"unused parameter"} for place, events in base.events.items()},
        weighted=False,
        clip=None,
        lossless=True,
    )


def with_parts_and_gaps(scenario, draw):
    """Split the batches, run out of memory, and return None."""
    size, events = draw.choice([None, 20, 64, "auto", "auto"]), dict(scenario.events)
    chances = dict.fromkeys(sorted(OUT_OF_MEMORY), 0.1 * (size == "auto"))
    chances["no loss"] = draw.choice([0, 0.3, 0.6])
    batches = range(EPOCHS * scenario.batches_per_epoch)
    for batch, (event, chance) in itertools.product(batches, chances.items()):
        if draw.random() < chance:
            for rank in draw.sample(range(MOST_RANKS), draw.choice([1, 2, MOST_RANKS])):
                others = events.get((batch, rank), set())
                events[batch, rank] = (others - OVERFLOWS if event == "no loss" else others) | {
                    event
                }
    activations = {} if size == "auto" else scenario.activations  # a budget would choose the size
    return replace(scenario, micro_batch_size=size, events=events, activations=activations)


class Block(nn.Module):
    """Its gradient depends on a buffer, so a forward pass too many or too few shows."""

    def __init__(self, is_exact):
        super().__init__()
        self.up, self.is_exact = nn.Linear(4, 16, bias=False), is_exact
        self.norm = nn.LayerNorm(16) if is_exact else nn.BatchNorm1d(16)
        self.down = nn.Linear(16, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        hidden = self.norm(self.up(x)).tanh()
        if self.training and not self.is_exact:
            self.calls += 1
            hidden = hidden * (torch.rand(hidden.shape) > 0.2)
        return x + self.down(hidden) * (1 + 0.3 * self.calls.cos())


class Network(nn.Module):
    def __init__(self, is_exact=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.expert = nn.Sequential(*map(Block, [is_exact] * 3)), nn.Linear(4, 4)

    def forward(self, batch):
        seed_the_cpu(batch["seed"])  # so that dropout is the same after a resume
        x = self.blocks(batch["inputs"].to(self.expert.weight.dtype))
        x = x + self.expert(x) if batch["use_expert"] else x
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * batch["gradient_factor"])
        return x

    def gradients(self):
        return {name: p.grad.clone() for name, p in self.named_parameters() if p.grad is not None}


def make_optimizer(parameters, scenario):
    """A sum over items is about a hundred times their mean."""
    rate = 0.0005 if scenario.weighted and not scenario.normalize and not scenario.clip else 0.05
    optimizer = torch.optim.SGD(parameters, rate, momentum=0.5 * ("updates" not in scenario.pieces))
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def true_gradient(scenario, window, model, buffers, sizes):
    """Leave the gradient of the window's big batch in ``model``, and update each rank's buffers."""
    model.zero_grad()
    total_loss, total_weight = 0, 0
    for batch in window:
        ranks = scenario.ranks_at(batch)
        for rank in range(ranks):
            data = scenario.micro_batch(batch, rank)
            buffers[rank] = {name: value.clone() for name, value in buffers[rank].items()}
            parts = parts_of(data, sizes[batch, rank])
            logits = [torch.func.functional_call(model, buffers[rank], (part,)) for part in parts]
            if not data["has_loss"]:
                continue
            items = int((data["labels"] != -100).sum())
            loss = F.cross_entropy(torch.cat(logits), data["labels"], reduction="sum")
            loss, weight = (loss, items) if scenario.weighted else (loss / items, 1)
            if "accumulation" not in scenario.pieces:
                loss = loss / scenario.window / ranks  # even if the window is short
            elif not scenario.normalize:
                loss = loss / ranks
            total_loss, total_weight = total_loss + loss, total_weight + weight
        if batch in dict(scenario.legs):  # a checkpoint holds rank 0's
            buffers[:] = [buffers[0]] * len(buffers)
    if not torch.is_tensor(total_loss):
        return {}
    buffers[:] = [buffers[0]] * len(buffers)  # as DDP does after a reduction
    is_mean = "accumulation" in scenario.pieces and scenario.normalize
    (total_loss / max(total_weight, 1) if is_mean else total_loss).backward()
    return model.gradients()


def true_run(scenario, applied):
    """The gradient of each step (None after an overflow), the final state and the final scale.

    Lossy compression takes its own path, so then follow the gradients that were ``applied``.
    """
    model = Network(scenario.is_exact).double()
    optimizer, scheduler = make_optimizer(model.parameters(), scenario)
    gradients, scale, clean_steps, overflows = [], INITIAL_SCALE, 0, 0
    buffers, sizes = [dict(model.named_buffers())] * scenario.most_ranks, scenario.part_sizes()
    for step, window in enumerate(scenario.windows()):
        places = [(batch, rank) for batch in window for rank in range(scenario.ranks_at(batch))]
        if any(OVERFLOWS & scenario.events.get(place, set()) for place in places):
            gradients.append(None)
            clean_steps, overflows = 0, overflows + 1
            scale /= 2 if overflows >= scenario.hysteresis else 1
            buffers = [buffers[0]] * len(buffers)
            continue
        gradients.append(true_gradient(scenario, window, model, buffers, sizes))
        if not gradients[-1]:
            continue
        if (clean_steps := clean_steps + 1) == scenario.growth_interval:
            scale, clean_steps, overflows = 2 * scale, 0, 0
        if not scenario.lossless:
            for name, parameter in model.named_parameters():
                parameter.grad = applied[step][name].double() if name in applied[step] else None
        if scenario.clip:
            nn.utils.clip_grad_norm_(model.parameters(), scenario.clip)
        optimizer.step()
        scheduler.step()
    return gradients, model.state_dict() | buffers[0], scale


def assert_true_result(scenario, applied, model_state, compression_state, counts):
    """``applied`` lists the gradient that each step of the real run saw, before clipping."""
    assert len(applied) == len([*scenario.windows()])
    gradients, true_state, scale = true_run(scenario, applied)
    steps = [step for step, gradient in enumerate(gradients) if gradient is not None]
    if scenario.lossless:
        for step in () if "updates" in scenario.pieces else steps:  # where each rank has its own
            assert_near(applied[step], gradients[step], f"gradient of step {step}")
    elif any(gradients):
        unsent = _without_prefix(compression_state.get("residual", {}))
        delivered = total([unsent, *(applied[step] for step in steps)])
        nothing = {name: torch.zeros_like(value) for name, value in delivered.items()}
        assert_near(delivered, nothing | total(gradients[s] for s in steps), "sent plus unsent")
    state = _without_prefix(model_state)
    for name in filter(scenario.is_defined, true_state):
        assert_near(state[name], true_state[name], name)
    if "precision" in scenario.pieces:
        assert counts == [len(gradients), len(gradients) - len(steps), scale]


def _without_prefix(tensors):
    return {name.removeprefix("network."): value for name, value in tensors.items()}


def assert_near(actual, expected, what):
    """To float32's rounding, measured against the largest entry."""
    values = [*expected.values()] if isinstance(expected, dict) else [expected]
    size = max(float(value.abs().max()) for value in values) if values else 0
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=2e-5 * size, check_dtype=False, msg=f"{what}: {{}}".format
    )


def total(gradients):
    sums = collections.defaultdict(float)
    for name, gradient in (item for each in gradients for item in each.items()):
        sums[name] = sums[name] + gradient.double()
    return sums
