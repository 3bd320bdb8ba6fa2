"""Optimizers that use their closure, or step, otherwise than torch's SGD does."""

import torch


class TwoPass(torch.optim.Optimizer):
    """Sharpness-aware minimisation: descend by the gradient at a point a little uphill."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.weights = self.param_groups[0]["params"]
        self.inner = torch.optim.SGD(self.weights, lr)

    @torch.no_grad()
    def first_step(self):
        self.starts = [weight.clone() for weight in self.weights]
        for weight in self.weights:
            weight.add_(0 if weight.grad is None else weight.grad, alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for weight, start in zip(self.weights, self.starts, strict=True):
            weight.copy_(start)
        self.inner.step()

    def step(self, closure=None):
        loss = closure()
        self.first_step()
        closure()
        self.second_step()
        return loss


class MovesFirst(TwoPass):
    """Takes the first gradient as given, and so calls its closure only once."""

    def step(self, closure=None):
        self.first_step()
        loss = closure()
        self.second_step()
        return loss


class Noisy(torch.optim.SGD):
    """Evaluates at noisy weights, written where autograd does not count it."""

    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.data += 0.01
        return super().step(closure)


class Zeroes(torch.optim.SGD):
    def step(self, closure=None):
        self.zero_grad(set_to_none=False)
        return super().step(closure)


UNUSUAL = [TwoPass, MovesFirst, Noisy, Zeroes, torch.optim.LBFGS]
