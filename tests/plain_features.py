"""One step with each feature alone. Each takes the package, which a test may have imported anew."""

import torch
from torch import nn


def _step(set_up=lambda model, optimizer: None, learn=None):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(2)))
    before, optimizer = model[0][0].bias.clone(), torch.optim.SGD(model.parameters(), 0.1)
    piece = set_up(model, optimizer)
    if learn is None:
        _loss(model).backward()
        optimizer.step()
    else:
        learn(model, optimizer, piece)
    assert not torch.equal(before, model[0][0].bias)


def _loss(model):
    return model(torch.ones(3, 2)).sum()


def _scale(le):
    def learn(model, optimizer, scaler):
        scaler.scale(_loss(model)).backward()
        scaler.step(optimizer)
        scaler.update()

    _step(lambda model, _: le.LossScaler(model), learn)


def _accumulate(le):
    def learn(model, optimizer, _):
        le.accumulate(model, [torch.ones(3, 2), torch.ones(1, 2)], lambda x: model(x).mean())
        optimizer.step()

    _step(learn=learn)


def _plan(le):
    budget = {"memory_budget": "1GB"}
    _step(lambda model, _: le.checkpoint_modules(model, "?", step=lambda: _loss(model), **budget))


FEATURES = {
    "Loss scaling": _scale,
    "Gradient accumulation": _accumulate,
    "Activation checkpointing": lambda le: _step(lambda m, _: le.checkpoint_modules(m, "?")),
    "Planning for a memory budget": _plan,
    "Gradient compression": lambda le: _step(le.compress_gradients),
    "Update compression": lambda le: _step(le.compress_updates),
}
