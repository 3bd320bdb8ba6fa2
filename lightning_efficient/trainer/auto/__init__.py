"""The three automatic pieces, each of which stands aside where it cannot apply."""

from lightning_efficient.trainer.auto.budget import AutoMemoryBudget
from lightning_efficient.trainer.auto.compression import AutoCompression
from lightning_efficient.trainer.auto.splitting import AutoMicroBatchSize
from lightning_efficient.trainer.namespaces import Callback


def auto_callbacks(device_memory: int | float | str | None = None) -> list[Callback]:
    """Callbacks that fit a step into memory and hide a slow link: ``Trainer(callbacks=...)``.

    They are an automatic memory budget, micro-batch size and level of gradient compression. While
    the model fits and the link is fast, training is Lightning's own, ``accumulate_grad_batches``
    included. A piece that cannot apply says so in one line, and the others go on. To configure one,
    add your own ``ActivationCheckpointing``, ``GradientAccumulator`` or compression, which takes
    its place.

    Args:
        device_memory: The memory of one device, such as "24GiB". None finds out what is free.
    """
    budget = AutoMemoryBudget(device_memory)
    return [budget, AutoMicroBatchSize(budget), AutoCompression()]
