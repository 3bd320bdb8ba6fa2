"""The package as it is shipped, and the rules of its layout."""

import ast
import inspect
import re
import shutil
import zipfile

import pytest

import lightning_efficient as le
from tests.commands import ROOT, python
from tests.stack import Stack

CORES = dict.fromkeys(["precision", "accumulation", "activations", "compression"], 2)
LAYERS = {"__init__.py": 0, "trainer": 1, **CORES, "_shared": 3, "_compat": 4}
LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric"}
SOURCES = sorted(ROOT.glob("lightning_efficient/**/*.py"))

# None in sys.modules makes a package look absent, in the second rank too.
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["numba", "triton", "tensorboard", "jsonargparse"]))
import lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel
import lightning_efficient as E

compression = E.GradientCompression()
callbacks = [E.GradientAccumulator(2), E.ActivationCheckpointing("layer"), compression]
trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=4, logger=False,
                    plugins=[E.LossScalingPrecision(init_scale=8)], callbacks=callbacks)
trainer.fit(BoringModel())
print("RESULT", compression.state.steps, E.__file__)
"""


@pytest.mark.slow
def test_the_wheel_trains_on_two_ranks_without_extras(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "lightning_efficient", source / "lightning_efficient")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", cwd=source, path=site)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "lightning_efficient" / "py.typed").exists()
    (tmp_path / "train.py").write_text(WITHOUT_EXTRAS)
    assert f"RESULT 4 {site}" in python("train.py", cwd=tmp_path, path=site)


WITHOUT_LIGHTNING = """
import sys, torch, torch.distributed as dist
import lightning_efficient as le

def loaded():
    return {name.split(".")[0] for name in sys.modules}

print(loaded())
# torch's compiler imports Triton itself, so look for the kernels.
assert not [name for name in sys.modules if "kernels.triton" in name]
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(2)))
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer, scaler = torch.optim.AdamW(model.parameters()), le.LossScaler(model)
le.checkpoint_modules(model, "?", memory_budget="1GB", step=lambda: model(torch.ones(2)).sum())
le.compress_gradients(model, optimizer, scaler=scaler)
le.accumulate(model, [torch.ones(2)] * 2, lambda x: model(x).sum(),
              backward=lambda loss: scaler.scale(loss).backward())
scaler.step(optimizer)
scaler.update()
assert scaler.total_steps == 1
print(loaded())
"""


@pytest.mark.slow
def test_the_plain_functions_load_no_lightning_and_importing_loads_no_extra(tmp_path):
    lines = python("-c", WITHOUT_LIGHTNING, cwd=tmp_path).splitlines()
    imported, used = (ast.literal_eval(line) for line in lines if line.startswith("{"))
    assert "lightning_efficient" in imported
    assert not used & LIGHTNING
    assert not imported & {"numba", "llvmlite", "transformers", "tensorboard"}


def imports_of(node):
    """What runs: imports for type checkers are left out."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from imports_of(child)


def part_of(path):
    return path.relative_to(ROOT / "lightning_efficient").parts[0]


def test_imports_go_one_way():
    assert {part_of(path) for path in SOURCES} == {*LAYERS}
    for path in SOURCES:
        own = part_of(path)
        for name in imports_of(ast.parse(path.read_text())):
            package, member = (*name.split("."), "")[:2]
            assert package not in LIGHTNING or own == "trainer", path
            if package == "lightning_efficient":
                assert member == own or LAYERS.get(member, 0) > LAYERS[own], (path, name)


def test_only_peers_calls_collectives_and_creates_groups():
    harmless = {"ProcessGroup", "is_available", "is_initialized", "get_world_size"}
    for path in set(SOURCES) - {ROOT / "lightning_efficient/_shared/peers.py"}:
        tree = ast.parse(path.read_text())
        attributes = (ast.unparse(node) for node in ast.walk(tree) if type(node) is ast.Attribute)
        for name in (*imports_of(tree), *attributes):
            if found := re.match(r"(?:dist|torch\.distributed)\.(\w+)", name):
                assert found[1] in {*harmless, "tensor"}, (path, name)


def test_no_class_of_lightning_is_tested_for_in_one_namespace_only():
    for path in SOURCES:
        tree = ast.parse(path.read_text())
        theirs = {name.split(".")[-1] for name in imports_of(tree) if name.startswith("lightning.")}
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
                assert not theirs & {*re.findall(r"\w+", ast.unparse(node.args[1]))}, path


def test_every_module_and_public_name_has_a_docstring():
    lacking = [str(path) for path in SOURCES if not ast.get_docstring(ast.parse(path.read_text()))]
    public = [getattr(le, name) for name in le.__all__]
    returned = [le.checkpoint_modules(Stack()), le.checkpoint_modules(Stack()).plan]
    for each in public + [type(value) for value in returned]:
        if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}("):  # a dataclass's own
            lacking.append(each.__name__)
        # Hooks inherit Lightning's descriptions.
        for name, member in inspect.getmembers(each) if isinstance(each, type) else ():
            is_code = isinstance(member, property) or inspect.isroutine(member)
            module = getattr(getattr(member, "fget", member), "__module__", None) or ""
            is_ours = is_code and module.startswith("lightning_efficient")
            if is_ours and not name.startswith("_") and not inspect.getdoc(member):
                lacking.append(f"{each.__name__}.{name}")
    assert lacking == []


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'lightning_efficient' has no attribute 'Scaler'"):
        _ = le.Scaler
