"""All four pieces on a model that FSDP2 shards and replicates: ``python -m examples.sharded``.

Four ranks stand for two machines of two devices. Each machine holds one replica, in two shards,
and only compressed gradients pass between the machines.
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader

import lightning_efficient as le
from examples.language_model import LanguageModel, Passages, byte_tokens, standard_library_text

REPLICAS, SHARDS = 2, 2


class ShardedLanguageModel(LanguageModel):
    def configure_model(self) -> None:
        if isinstance(self.network, FSDPModule):  # Lightning calls this for every stage
            return
        device_type, names = self.trainer.strategy.root_device.type, ("replicate", "shard")
        mesh = init_device_mesh(device_type, (REPLICAS, SHARDS), mesh_dim_names=names)
        for block in self.network.blocks:
            fully_shard(block, mesh=mesh)
        fully_shard(self.network, mesh=mesh)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps, ranks = parser.parse_args().steps, REPLICAS * SHARDS
    L.seed_everything(0)  # FSDP2 does not copy the first replica's weights to the others

    compression = le.GradientCompression()
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= ranks else "cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
        max_steps=steps,
        gradient_clip_val=1.0,
        plugins=[le.LossScalingPrecision(init_scale=2**12)],
        callbacks=[
            le.GradientAccumulator(2),
            le.ActivationCheckpointing(),
            compression,
        ],
        logger=False,
        enable_checkpointing=False,
    )
    passages = Passages(byte_tokens(standard_library_text()), context=64)
    trainer.fit(ShardedLanguageModel(depth=2), DataLoader(passages, batch_size=2, shuffle=True))
    assert compression.state is not None
    loss = trainer.callback_metrics["loss/train"]
    trainer.print(f"Loss {loss:.2f}; between the replicas: {compression.state.summary()}")


if __name__ == "__main__":
    main()
