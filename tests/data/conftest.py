import json
import zlib

import numpy as np
import pytest
import torch
from mmengine.evaluator import Evaluator
from PIL import Image

import swin_mm  # noqa: F401
from swin_mm.data.datasets import InstanceDataset, LoadImage, LoadLabelMap, SemanticDataset
from swin_mm.evaluation.coco import CocoMetric
from swin_mm.evaluation.iou import IoUMetric

QUICK = {"serialize_data": False}  # serialising ends in a full garbage collection


class Files:
    """Writes small datasets below `root`."""

    def __init__(self, root):
        self.root = root

    def path(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def text(self, name, content):
        content = content if isinstance(content, str) else json.dumps(content)
        self.path(name).write_bytes(content.encode())

    def image(self, name, size=(64, 48), orientation=1):
        """Noise that depends on the file's base name alone."""
        rng = np.random.default_rng(zlib.crc32(name.rsplit("/", 1)[-1].encode()))
        exif = Image.Exif()
        exif[0x0112] = orientation
        pixels = rng.integers(0, 256, (size[1], size[0], 3), np.uint8)
        Image.fromarray(pixels).save(self.path(name), exif=exif)

    def mask(self, name, values, size=(64, 48), dtype=np.uint8):
        """Upright stripes of equal width, one for each value or colour."""
        values = np.array(values, dtype)
        row = values[np.arange(size[0]) * len(values) // size[0]]
        Image.fromarray(np.repeat(row[None], size[1], axis=0)).save(self.path(name))

    def masks(self, values, count=2, **keywords):
        for split in ("train", "val"):
            for n in range(count):
                self.image(f"images/{split}/{split}{n}.jpg")
                self.mask(f"masks/{split}/{split}{n}.png", values, **keywords)

    @staticmethod
    def annotation(category=1, box=(8, 8, 24, 16), image=1, **changes):
        x, y, w, h = box
        polygon = [x, y, x + w, y, x + w, y + h, x, y + h]
        record = dict(id=0, image_id=image, category_id=category, bbox=list(box), area=w * h)
        record |= dict(iscrowd=0, segmentation=[polygon]) | changes
        return {key: value for key, value in record.items() if value is not None}

    def coco(self, annotations=None, names=None, splits=("train", "val"), count=1, size=(64, 48)):
        for split in splits:
            images = [
                dict(id=n, file_name=f"{split}{n}.png", width=size[0], height=size[1])
                for n in range(1, count + 1)
            ]
            for image in images:
                self.image(f"{split}/{image['file_name']}", size)
            content = dict(
                images=images,
                annotations=[self.annotation()] if annotations is None else annotations,
                categories=[dict(id=i, name=name) for i, name in (names or {1: "widget"}).items()],
            )
            self.text(f"annotations/{split}.json", content)

    def edit(self, name, change):
        content = json.loads((self.root / name).read_text())
        change(content)
        self.text(name, content)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path / "data")


@pytest.fixture(scope="session")
def files_in():
    return Files


def _score(metric, dataset, samples):
    evaluator = Evaluator(metric)
    evaluator.dataset_meta = dataset.metainfo
    evaluator.process(samples)
    return evaluator.evaluate(len(dataset))


@pytest.fixture(scope="session")
def perfect_scores():
    """Scores of the labels that mmdet's own transforms load for training, given as predictions."""
    from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs
    from mmengine.structures import InstanceData

    def score(root, split="val", masks=True, **keywords):
        pipeline = [LoadImage(), LoadAnnotations(with_mask=masks), PackDetInputs()]
        dataset = InstanceDataset(root, split, pipeline, test_mode=True, **QUICK, **keywords)
        samples = [dataset[index]["data_samples"] for index in range(len(dataset))]
        for sample in samples:
            truth = sample.gt_instances
            sample.pred_instances = InstanceData(
                bboxes=truth.bboxes.tensor, labels=truth.labels, scores=torch.ones(len(truth))
            )
            if masks:
                sample.pred_instances.masks = truth.masks.to_tensor(torch.bool, "cpu")
        return _score(CocoMetric(metric=["bbox", "segm"] if masks else "bbox"), dataset, samples)

    return score


@pytest.fixture(scope="session")
def semantic_scores():
    """Scores of `predict(labels)`, which by default returns the labels."""

    def score(root, predict=lambda labels: labels, split="val", **keywords):
        dataset = SemanticDataset(root, split, [LoadImage(), LoadLabelMap()], **QUICK, **keywords)
        samples = []
        for index in range(len(dataset)):
            loaded = dataset[index]
            assert loaded["gt_seg_map"].shape == loaded["img"].shape[:2]
            truth = torch.from_numpy(loaded["gt_seg_map"])[None].long()
            guess = predict(truth.where(truth != 255, 0))
            samples.append({"gt_sem_seg": {"data": truth}, "pred_sem_seg": {"data": guess}})
        return _score(IoUMetric(), dataset, samples)

    return score
