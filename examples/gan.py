"""A Wasserstein GAN in fp16: manual optimization, two optimizers and a gradient penalty."""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_efficient import LossScalingPrecision


def perceptron(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU()]
    return nn.Sequential(*hidden, nn.Linear(32, outputs))


class GAN(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = perceptron(2, 2), perceptron(2, 1)

    def gradient_penalty(self, points: Tensor) -> Tensor:
        # This inner backward pass runs in fp16 too, so scale it as the plugin scales the outer one.
        scale = getattr(self.trainer.precision_plugin, "loss_scale", 1.0) / len(points)
        points = points.detach().requires_grad_()
        scores = self.critic(points).float().sum()
        (slopes,) = torch.autograd.grad(scores * scale, points, create_graph=True)
        return ((slopes / scale).norm(dim=1) - 1).square().mean()

    def training_step(self, real: Tensor) -> None:
        for_generator, for_critic = self.optimizers()

        self.toggle_optimizer(for_critic)
        fake = self.generator(torch.randn_like(real)).float()
        distance = self.critic(real).float().mean() - self.critic(fake).float().mean()
        penalty = self.gradient_penalty(real.lerp(fake, torch.rand_like(real[:, :1])))
        self.descend(for_critic, penalty - distance)

        self.toggle_optimizer(for_generator)
        self.descend(for_generator, -self.critic(self.generator(torch.randn_like(real))).mean())
        self.log("distance", distance, prog_bar=True)

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(optimizer, gradient_clip_val=1.0)
        optimizer.step()
        self.untoggle_optimizer(optimizer)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        rates = {self.generator: 1e-3, self.critic: 4e-3}
        return [torch.optim.Adam(net.parameters(), lr, (0.5, 0.9)) for net, lr in rates.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=1000)
    arguments = parser.parse_args()
    L.seed_everything(0)
    real = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(64 * arguments.batches, 2)
    model, precision = GAN(), LossScalingPrecision()
    trainer = L.Trainer(devices=1, max_epochs=1, plugins=[precision], enable_checkpointing=False)
    trainer.fit(model, DataLoader(real, 64))
    print(precision.statistics())
    x, y = model.generator(torch.randn(4096, 2)).mean(0).tolist()
    print(f"Generated points centre on ({x:.2f}, {y:.2f}); real ones on (2, -1).")


if __name__ == "__main__":
    main()
