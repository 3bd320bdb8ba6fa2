"""Trains with every piece, in a torch that takes itself for built without ``torch.distributed``."""

import sys
import warnings


class WithoutDistributed:
    """torch tells such a build by these names, and defines no distributed class without them."""

    def find_spec(self, name, path=None, target=None):
        if name == "torch.distributed":
            for each in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                vars(sys.modules["torch._C"]).pop(each, None)


def main():
    import pytest
    import torch

    import lightning_efficient as le
    from tests.plain_features import FEATURES
    from tests.stack import PIECES, Stack, pieces
    from tests.trainers import MemoryLogger, loader, make_trainer

    assert not torch.distributed.is_available()
    assert not hasattr(torch.distributed, "is_initialized")
    warnings.simplefilter("ignore")  # that compression has nothing to do
    for use in FEATURES.values():
        use(le)
    with pytest.raises(RuntimeError, match=r"torch \d.* was built without it"):
        le.CompressionState(Stack())
    for compression in (le.GradientCompression(), le.UpdateCompression()):
        model, settings = Stack(depth=3), pieces(PIECES[:3], compression)
        trainer = make_trainer(logger=MemoryLogger(), log_every_n_steps=1, **settings)
        trainer.fit(model, loader([0] * 6))
        trainer.save_checkpoint("last.ckpt")
        assert trainer.precision_plugin.total_steps == 2
        assert not torch.equal(model.flat(), Stack(depth=3).flat())
    print("trained")


if __name__ == "__main__":
    sys.meta_path.insert(0, WithoutDistributed())
    main()
