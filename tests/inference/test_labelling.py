import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import swin_mm
from swin_mm.data import geometry, read_dataset
from swin_mm.errors import UserError

SEGMENTOR, DETECTOR, BOXES = "upernet_swin-t", "mask-rcnn_swin-t", "cascade-rcnn_swin-t"


@pytest.fixture
def photos(photo, tmp_path):
    (tmp_path / "in").mkdir()
    for seed in range(3):
        Image.fromarray(photo(seed, 60, 80 + seed)).save(tmp_path / f"in/{seed}.v1.png")
    return sorted((tmp_path / "in").iterdir())


def label(file, photos, kind, out=None):
    out = out or photos[0].parents[1] / "out"
    assert swin_mm.predict(file, photos, out, labels=kind, min_score=0) == []
    return out / "labels"


@pytest.mark.parametrize("kind", ["coco", "labelme", "yolo"])
@pytest.mark.parametrize("name", [DETECTOR, BOXES])
def test_objects_are_read_back(checkpoint, photos, name, kind):
    data = read_dataset(label(checkpoint(name), photos, kind))
    assert (data.format, data.classes, list(data.splits)) == (
        kind,
        ["cat", "dog", "Vögel"],
        ["train"],
    )
    for sample, found in zip(
        data.samples, swin_mm.Predictor(checkpoint(name))(photos), strict=True
    ):
        assert sample.is_predicted and sample.path.read_bytes() == found.path.read_bytes()
        sides = found.boxes.round()[:, 2:] - found.boxes.round()[:, :2]
        found = found[found.areas > 0 if found.masks else sides.min(axis=1) > 0]
        assert [one.label for one in sample.instances] == found.labels.tolist() != []
        for one, expected in zip(sample.instances, found, strict=True):
            if name == BOXES:
                assert one.box == pytest.approx(expected.boxes[0], abs=0.501)
            else:
                ours = geometry.to_rle(one.mask, sample.size)
                assert coco_mask.iou([ours], [expected.masks.rle(0)], [0]) > 0.9


@pytest.mark.parametrize("kind", ["coco", "labelme", "yolo", "masks"])
def test_label_maps_are_read_back(checkpoint, photos, kind):
    data = read_dataset(label(checkpoint(SEGMENTOR), photos, kind), "semantic")
    results = swin_mm.Predictor(checkpoint(SEGMENTOR))(photos)
    for sample, found in zip(data.samples, results, strict=True):
        same = (
            np.array(data.classes)[data.label_map(sample)] == np.array(found.classes)[found.labels]
        )
        assert sample.is_predicted and same.mean() >= (1 if kind == "masks" else 0.95)


def test_masks_hold_the_objects_of_one_class(
    checkpoint, small_config, save_checkpoint, photos, tmp_path
):
    with pytest.raises(UserError, match="Choose --labels coco"):
        label(checkpoint(DETECTOR), photos, "masks")
    config = small_config(DETECTOR)
    config.model.test_cfg.rcnn.max_per_img = 1
    config.model.roi_head.bbox_head.num_classes = config.model.roi_head.mask_head.num_classes = 1
    file = save_checkpoint(config, tmp_path / "m.pth", {"classes": ["cell"]})
    data = read_dataset(label(file, photos, "masks"), "instance")
    assert data.classes == ["cell"]
    areas = [[area for area in found.areas if area] for found in swin_mm.Predictor(file)(photos)]
    assert [[one.area for one in sample.instances] for sample in data.samples] == areas
    assert any(areas)


def test_pycocotools_opens_the_coco_form(checkpoint, photos):
    root = label(checkpoint(DETECTOR), photos, "coco")
    coco = COCO(root / "annotations/instances_default.json")
    assert all(
        (root / "images/default" / image["file_name"]).exists() for image in coco.imgs.values()
    )
    masks, areas = zip(
        *((coco.annToMask(a).sum(), a["area"]) for a in coco.anns.values()), strict=True
    )
    assert sum(masks) == pytest.approx(sum(areas), rel=0.02)


def test_only_corrected_labels_validate_and_they_are_never_overwritten(checkpoint, photos):
    root = label(checkpoint(DETECTOR), photos, "labelme")
    label(checkpoint(DETECTOR), photos, "labelme")
    with pytest.raises(UserError, match="labels of other images"):
        label(checkpoint(DETECTOR), photos[:1], "labelme")
    for n, path in enumerate(sorted(root.glob("*.v1.json"))):
        content = json.loads(path.read_text())
        content["shapes"].reverse()  # saved again, as a tool may
        if n == 1:
            content["shapes"][0]["points"][0][0] += 3
        path.write_text(json.dumps(content, indent=2))
    splits = read_dataset(root).splits
    assert [[one.path.name[0] for one in own] for own in splits.values()] == [["0", "2"], ["1"]]
    with pytest.raises(UserError, match="were corrected"):
        label(checkpoint(DETECTOR), photos, "labelme")


def test_labels_inside_a_dataset_or_the_inputs_are_not_taken_for_more_of_them(checkpoint, photos):
    data = photos[0].parent
    for path in photos:
        path.with_suffix(".txt").write_text("0 .5 .5 .2 .2")
    (data / "classes.txt").write_text("cat")
    for _ in range(2):
        swin_mm.predict(checkpoint(BOXES), data, data / "out", labels="yolo", min_score=0)
    assert len(list((data / "out/labels/images").iterdir())) == 3
    for folders in (data, [data, data / "out/labels"]):
        assert sorted(sample.path for sample in read_dataset(folders).samples) == photos
