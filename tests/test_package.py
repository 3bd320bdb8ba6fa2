"""The package as it is shipped, and the rules of its layout."""

import ast
import shutil
import zipfile

from tests.commands import ROOT, python

FEATURES = {"precision", "accumulation", "activations", "compression"}

# None in sys.modules makes a package look absent, in the second rank too.
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["numba", "tensorboard", "jsonargparse"]))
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


def test_importing_loads_no_extra(tmp_path):
    # Lightning comes first, because torchmetrics, which it imports, may load transformers.
    script = (
        "import sys, lightning; before = set(sys.modules); import lightning_efficient;"
        "print({name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = ast.literal_eval(python("-c", script, cwd=tmp_path).splitlines()[-1])
    assert "lightning_efficient" in loaded
    assert not loaded & {"numba", "llvmlite", "transformers", "tensorboard"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_features_stay_apart_from_each_other_and_from_lightning():
    paths = [path for name in FEATURES for path in ROOT.glob(f"lightning_efficient/{name}/*.py")]
    assert {path.parent.name for path in paths} == FEATURES
    for path in paths:
        for name in imports_of(path):
            package, member = (*name.split("."), "")[:2]
            if package == "lightning_efficient":
                assert member not in FEATURES - {path.parent.name}, path
            if package == "lightning" or (package, member) == ("lightning_efficient", "_step"):
                assert path.stem in ("callback", "plugin", "run"), path
