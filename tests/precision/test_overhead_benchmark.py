"""The benchmark's two Trainers never leave each other waiting."""

import pytest
from lightning.pytorch import Callback

from benchmarks.overhead import Case, compare

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:GPU available")]


class FailsOnTheThirdBatch(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 2:
            raise KeyError("failure")


@pytest.mark.parametrize("side", ["stock", "ours"])
@pytest.mark.parametrize("fault", [{"callbacks": [FailsOnTheThirdBatch()]}, {"plugins": "failure"}])
def test_a_failure_on_either_side_is_raised(side, fault):
    with pytest.raises(Exception, match=r"failure|Found invalid type for plugin"):
        compare(Case("failing", {}, {}, 1)._replace(**{side: fault}), 1000, "cpu")


def test_both_sides_finish():
    assert min(compare(Case("control", {}, {}, 1), 6, "cpu")) > 0
