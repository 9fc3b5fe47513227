"""What users call, as whole processes: `swin-mm` against mmdet's and mmseg's own entry points."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS
from PIL import Image

from benchmarks.harness import Settings, Workload
from benchmarks.models import build, image, model_config, objects, patches
from swin_mm import weights
from swin_mm.models import family_of

_PHOTOS = [(480, 640), (640, 480), (683, 1024), (1200, 1600)] * 3  # heights and widths
_STEPS, _VALIDATED = 6, 2


class Command(Workload):
    """`verb` is "one" or "folder" (both predict), "test" or "train", on the published config."""

    def __init__(self, verb: str, head: str, settings: Settings, name: str) -> None:
        super().__init__(settings, name)
        self.verb, self.temporary = verb, tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        model = f"{head}_swin-{settings.model_size}"
        config = model_config(model, stock=name == "stock", attention=settings.attention)
        self.semantic = family_of(config).task == "semantic"
        dataset = DATASETS.get(f"{config.default_scope}.{config.test_dataloader.dataset.type}")
        self._write_data(dataset.METAINFO["classes"])
        self._shorten(config)
        config.dump(self.folder / "config.py")
        meta = {"dataset_meta": dataset.METAINFO}
        weights.stamp(meta, config)
        state = build(config.model, torch.device("cpu")).state_dict()
        torch.save({"meta": meta, "state_dict": state}, self.folder / "model.pth")

    def _write_data(self, classes: list[str]) -> None:
        """JPEG photos, with their labels as ADE20K and as COCO store them."""
        categories = [{"id": label + 1, "name": name} for label, name in enumerate(classes)]
        coco: dict = {"info": {}, "images": [], "annotations": [], "categories": categories}
        for name in ("photos", "masks"):
            (self.folder / name).mkdir()
        for index, photo in enumerate(_PHOTOS):
            height, width = size = tuple(round(side * self.settings.scale) for side in photo)
            pixels = image(index, (height, width)).permute(1, 2, 0).numpy()
            Image.fromarray(pixels).save(self.folder / f"photos/{index}.jpg", quality=90)
            labels = patches(index, 1, len(classes), (height, width))[0].numpy()
            Image.fromarray(labels).save(self.folder / f"masks/{index}.png")
            entry = dict(zip(("height", "width"), size, strict=True))
            coco["images"].append(entry | {"id": index, "file_name": f"{index}.jpg"})
            found = objects(index, (height, width))
            for (x1, y1, x2, y2), label in zip(found.bboxes.tolist(), found.labels, strict=True):
                box, number = [x1, y1, x2 - x1, y2 - y1], len(coco["annotations"]) + 1
                coco["annotations"].append(
                    {"id": number, "image_id": index, "category_id": int(label) + 1, "iscrowd": 0}
                    | {"bbox": box, "area": np.prod(box[2:]) / 2}
                    | {"segmentation": [[x1, y1, x2, y2, x1, y2]]}
                )
        (self.folder / "coco.json").write_text(json.dumps(coco))

    def _shorten(self, config: Config) -> None:
        """Point the config at the photos, and end it after one pass and a short validation."""
        for split in ("train", "val", "test"):
            dataset = config[f"{split}_dataloader"].dataset
            dataset.data_root = str(self.folder)
            if self.semantic:
                dataset.data_prefix = dict(img_path="photos", seg_map_path="masks")
            else:
                dataset.update(ann_file="coco.json", data_prefix=dict(img="photos"))
        config.val_dataloader.dataset.indices = _VALIDATED
        config.merge_from_dict({"effective_batch_size": 2, "randomness.seed": 0})
        if self.semantic:
            config.train_cfg.update(max_iters=_STEPS, val_interval=_STEPS)
        else:  # the mean of the published sizes, so that chance gives neither side smaller images
            resize = dict(type="Resize", scale=(1333, 640), keep_ratio=True)
            config.train_dataloader.dataset.pipeline[3], config.train_cfg.max_epochs = resize, 1
        for evaluator in (config.val_evaluator, config.test_evaluator):
            if not self.semantic:
                evaluator.ann_file = str(self.folder / "coco.json")
            if self.name == "stock":
                evaluator.type = evaluator.type.removeprefix("swin_mm.")
        if self.name == "stock":
            config.pop("runner_type")
            config.optim_wrapper.pop("constructor")

    def run(self) -> None:
        photos = "photos/0.jpg" if self.verb == "one" else "photos"
        with tempfile.TemporaryDirectory() as out:
            if self.name == "stock":
                words = [str(Path(__file__).with_name("stock.py")), self.verb, photos, out]
            elif self.verb == "train":
                words = ["train", "config.py", "--weights", "model.pth", "--work-dir", out]
            elif self.verb == "test":
                words = ["test", "model.pth", "--work-dir", out]
            else:
                words = ["predict", "model.pth", photos, "--out", out]
            if self.name != "stock":
                words = ["-m", "swin_mm", *words, "--device", "cpu"]
            variables = os.environ | {"OMP_NUM_THREADS": str(self.settings.threads)}
            variables["CUDA_VISIBLE_DEVICES"] = ""
            done = subprocess.run(
                [sys.executable, *words], cwd=self.folder, env=variables, capture_output=True
            )
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace"))

    def output(self) -> None:
        """The models' own rows compare results."""

    def peak_mib(self) -> None:  # type: ignore[override]
        """A child's record of its peak starts from this process's, so it is not given."""
