"""When the logits dominate the peak, recomputing blocks cannot help, but a fused loss can.

python -m examples.fused_loss
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_efficient import ActivationCheckpointing


class LanguageModel(L.LightningModule):
    def __init__(self, *, fused: bool, vocabulary: int = 8192, width: int = 64) -> None:
        super().__init__()
        self.fused = fused
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
            for _ in range(4)
        )
        self.head = nn.Linear(width, vocabulary, bias=False)

    def training_step(self, tokens: Tensor) -> Tensor:
        hidden, targets = self.embedding(tokens[:, :-1]), tokens[:, 1:].flatten()
        mask = nn.Transformer.generate_square_subsequent_mask(hidden.size(1), self.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        hidden = hidden.flatten(0, 1)
        if not self.fused:
            return F.cross_entropy(self.head(hidden), targets)
        # Without `options`, torch computes the whole logits after all.
        options = nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(hidden, self.head.weight, targets, options=options)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def train(model: LanguageModel, memory_budget: str) -> ActivationCheckpointing:
    tokens = torch.randint(model.head.out_features, (32, 65))
    callback = ActivationCheckpointing(memory_budget=memory_budget)
    trainer = L.Trainer(
        devices=1, max_epochs=1, logger=False, enable_checkpointing=False, callbacks=[callback]
    )
    trainer.fit(model, DataLoader(list(tokens), batch_size=16))  # type: ignore[arg-type]
    return callback


def main() -> None:
    if not hasattr(F, "linear_cross_entropy"):
        raise SystemExit(f"torch {torch.__version__} has no F.linear_cross_entropy. Upgrade it.")
    try:
        train(LanguageModel(fused=False), "12MiB")
    except ValueError as error:
        print(f"With F.cross_entropy:\n{error}\n")
    plan = train(LanguageModel(fused=True), "12MiB").plan
    print(f"With F.linear_cross_entropy:\n{plan}")


if __name__ == "__main__":
    main()
