import json
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from PIL import Image

import swin_mm

# Each name must ask for a module itself, since an earlier import could hide a missed one.
LOOK_UP = """
import json, sys
from importlib import import_module
import swin_mm
from swin_mm.openmmlab import deferred

deferred.defer_imports()
missed = []
for scope, kind, name, home in json.load(sys.stdin):
    registry, asked = getattr(import_module(f"{scope}.registry"), kind), []
    deferred.import_module = lambda module: asked.append(module) or import_module(module)
    found = registry.get(name)
    sought = any(not hasattr(sys.modules[module], "__path__") for module in asked)
    sought |= home.startswith("torch.nn.modules.activation")  # mmcv's, which are never deferred
    if not (found and sought and f"{found.__module__}.{found.__name__}" == home):
        missed.append([scope, kind, name])
print(json.dumps(missed))
"""
COMMAND = """
import sys
from swin_mm.cli import main

main()
print("loaded:", sorted({"mmdet.models.detectors.yolo", "mmseg.models.backbones.beit", "timm",
                         "transformers", "torch._dynamo", "matplotlib.pyplot"} & set(sys.modules)))
"""


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def test_every_name_gives_the_class_that_an_eager_import_gives():
    names = []
    for scope in ("mmdet", "mmseg"):
        for kind in ("MODELS", "TASK_UTILS", "TRANSFORMS", "DATASETS", "METRICS"):
            registry = getattr(import_module(f"{scope}.registry"), kind)
            registry.import_from_location()
            for name, found in (registry.parent.module_dict | registry.module_dict).items():
                if found.__module__.startswith((scope, "mmcv", "mmengine.model", "torch")):
                    names.append([scope, kind, name, f"{found.__module__}.{found.__name__}"])
    assert len(names) > 700
    assert json.loads(python(LOOK_UP, input=json.dumps(names))) == []


@pytest.mark.parametrize("name", ["upernet_swin-t", "cascade-mask-rcnn_shuffle-t"])
def test_the_commands_give_the_same_without_the_heavy_imports(name, tiny_file, shapes, tmp_path):
    options = {"report": False, "train_dataloader.num_workers": 0, "val_dataloader.num_workers": 0}
    options["model.test_cfg.rcnn.score_thr"] = 0.0
    run = swin_mm.train(
        tiny_file(name), shapes, work_dir=tmp_path, epochs=1, size=64, seed=0, cfg_options=options
    )
    image = shapes / "test/test_001.png"
    swin_mm.predict(run.checkpoint, image, tmp_path / "eager")
    command = ["predict", run.checkpoint, image, "--out", tmp_path / "deferred"]
    assert python(COMMAND, *command) == "loaded: []"

    python(COMMAND, "test", run.checkpoint)
    assert json.loads((tmp_path / "test/metrics.json").read_text()) == run.metrics

    def read(folder):
        if name.startswith("upernet"):
            return np.array(Image.open(tmp_path / folder / "masks/test_001.png")).tolist()
        return json.loads((tmp_path / folder / "predictions.json").read_text())

    assert read("deferred") == read("eager") != []
