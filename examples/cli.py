"""Set the pieces from YAML: ``python -m examples.cli fit --config examples/config.yaml``."""

import lightning as L
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from examples.language_model import LanguageModel, Passages, byte_tokens, standard_library_text


class StandardLibrary(L.LightningDataModule):
    def __init__(self, batch_size: int = 4, context: int = 64) -> None:
        super().__init__()
        self.batch_size, self.context = batch_size, context

    def train_dataloader(self) -> DataLoader:
        passages = Passages(byte_tokens(standard_library_text()), self.context)
        return DataLoader(passages, self.batch_size, shuffle=True)


if __name__ == "__main__":
    LightningCLI(LanguageModel, StandardLibrary)
