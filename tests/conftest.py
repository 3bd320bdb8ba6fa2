import gc
import importlib
from contextlib import closing
from importlib.util import find_spec

import pytest
import torch

from tests.ranks import Ranks, on_own_device

torch.set_num_threads(1)  # tiny tensors and several ranks: threads only contend


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="how many scenarios test_scenarios.py draws")


def pytest_configure(config):
    if config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        return  # xdist's controller runs no test, and the workers would wait for its imports
    importlib.import_module("tests.warm")
    # pytest imports a filter's class, so pyproject.toml cannot name those of optional packages,
    # nor Lightning's, which would import Triton before `tests/__init__.py` has set it up.
    for category in (
        "jsonargparse._deprecated.JsonargparseDeprecationWarning",
        "lightning.fabric.utilities.warnings.PossibleUserWarning",
        "lightning_fabric.utilities.warnings.PossibleUserWarning",
    ):
        if find_spec(category.partition(".")[0]):
            config.addinivalue_line("filterwarnings", f"ignore::{category}")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("gpu"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


def pytest_collection_finish():
    gc.freeze()  # the test modules and what they import


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would list their objects as leaks on exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A device's type, which is also a Trainer's ``accelerator``.

    A test for CUDA takes this, so that a machine without a GPU runs as much of it as it can.
    """
    return request.param


@pytest.fixture(
    params=[
        pytest.param(("cpu", "gloo"), id="cpu"),
        pytest.param(("cuda", "gloo"), id="cuda-gloo", marks=pytest.mark.gpu),
        pytest.param(("cuda", "nccl"), id="cuda-nccl", marks=pytest.mark.gpu),
    ]
)
def on_devices(request, ranks):
    """``on_devices(2, function, ...)`` lists what ``function(device, ...)`` returns on two ranks.

    Gloo's ranks share one GPU. NCCL's need one each, and the test skips if there are too few.
    """
    device_type, backend = request.param

    def run(world_size, *arguments):
        if backend == "gloo":
            return ranks(world_size).run(on_own_device, device_type, *arguments, timeout=240)
        if torch.cuda.device_count() < world_size:
            pytest.skip(f"needs {world_size} CUDA devices")
        with closing(Ranks(world_size, backend)) as group:
            return group.run(on_own_device, device_type, *arguments, timeout=240)

    return run


@pytest.fixture(scope="session")
def rank_groups():
    groups = {}
    yield groups
    for group in groups.values():
        group.close()


@pytest.fixture(autouse=True)
def _end_wasteful_ranks(rank_groups):
    """Each process group of a rank polls for good, such as that of an unclosed update handle."""
    for group in rank_groups.values():
        group.idle_tests += 1
        if group.idle_tests == 150 or group.count_threads() > 75:  # three for each process group
            group.close()


@pytest.fixture(scope="session")
def ranks(rank_groups):
    """``ranks(3).run(function)``: a shared group of that many gloo ranks."""
    return lambda size: rank_groups.setdefault(size, Ranks(size))


@pytest.fixture(scope="session")
def simulated(rank_groups):
    """Like ``ranks``, in processes that have the simulated device. One has no process group."""
    from tests import simulated_device  # with Lightning, which xdist's controller does not need

    if not simulated_device.IS_POSSIBLE:
        pytest.skip("before torch 2.10, a device cannot be written in Python")
    return lambda size: rank_groups.setdefault(
        ("simulated", size), Ranks(size, "gloo" if size > 1 else None, simulated_device.install)
    )


@pytest.fixture
def with_tokenizer(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<end>": 0, "the": 1, "a": 2, "?": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"eos_token": "<end>", "pad_token": "<end>"}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def tiny_gpt(with_tokenizer):
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"n_embd": 16, "n_layer": 3, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=4, **shape)).save_pretrained(with_tokenizer)
    return with_tokenizer


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
