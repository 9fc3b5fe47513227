"""`predict`'s files, scored by independent code, give `test`'s numbers; so does the ONNX file."""

import json
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import swin_mm
from swin_mm.inference.onnx.file import OnnxModel

SEGMENTOR, DETECTOR = "upernet_swin-t", "mask-rcnn_swin-t"
SIZES = [(70, 131), (150, 90), (40, 50)]


def write_images(folder, photo):
    folder.mkdir(parents=True)
    for number, size in enumerate(SIZES, 1):
        Image.fromarray(photo(number, *size)).save(folder / f"{number}.jpg")
    return folder


def scores(file, tmp_path, **options):
    return swin_mm.test(
        file,
        data=tmp_path / "data",
        split="all",
        work_dir=tmp_path / file.suffix[1:],
        device="cpu",
        cfg_options={"test_dataloader.num_workers": 0, "test_dataloader.persistent_workers": False}
        | options,
    )


@pytest.fixture(params=["checkpoint", "exported"])
def model_file(request):
    return request.getfixturevalue(request.param)


def test_coco_scores(checkpoint, model_file, photo, tmp_path):
    swin_mm.predict(checkpoint(DETECTOR), write_images(tmp_path / "data/images", photo), tmp_path)
    entries = json.loads((tmp_path / "predictions.json").read_text())
    # A truth that random weights get partly right: every other one of their own masks.
    found = [(entry, entry["segmentation"]) for entry in entries[::2]]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [
            dict(id=i, file_name=f"{i}.jpg", height=h, width=w) for i, (h, w) in enumerate(SIZES, 1)
        ],
        "categories": [dict(id=3, name="cat"), dict(id=7, name="dog"), dict(id=200, name="Vögel")],
        "annotations": [
            dict(
                entry,
                id=i,
                iscrowd=0,
                area=area,
                bbox=coco_mask.toBbox(mask).tolist(),
            )
            for i, (entry, mask) in enumerate(found, 1)
            if (area := int(coco_mask.area(mask))) > 4
        ],
    }
    truth.createIndex()
    (tmp_path / "data/annotations.json").write_text(json.dumps(truth.dataset))

    result = scores(model_file(DETECTOR), tmp_path)
    for kind in ("bbox", "segm"):
        evaluation = COCOeval(truth, truth.loadRes(str(tmp_path / "predictions.json")), kind)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        assert 0.1 < evaluation.stats[0] < 0.95
        assert result[f"coco/{kind}_mAP"] == pytest.approx(evaluation.stats[0], abs=1e-3)


def test_a_split_with_no_labels_is_refused(checkpoint, photo, tmp_path):
    write_images(tmp_path / "data/images", photo)
    images = [
        dict(id=i, file_name=f"{i}.jpg", height=h, width=w) for i, (h, w) in enumerate(SIZES, 1)
    ]
    coco = dict(images=images, annotations=[], categories=[dict(id=3, name="cat")])
    (tmp_path / "data/annotations.json").write_text(json.dumps(coco))
    with pytest.raises(swin_mm.UserError, match="no labels to score against"):
        scores(checkpoint(DETECTOR), tmp_path)


def test_label_map_scores(checkpoint, model_file, photo, tmp_path):
    swin_mm.predict(checkpoint(SEGMENTOR), write_images(tmp_path / "data/images", photo), tmp_path)
    (tmp_path / "data/masks").mkdir()
    (tmp_path / "data/classes.txt").write_text("cat\ndog\nVögel\n", encoding="utf-8")
    confusion = np.zeros((3, 3))
    for file in (tmp_path / "masks").iterdir():
        labels = np.searchsorted((3, 7, 200), Image.open(file))
        truth = np.roll(labels, 1, axis=0)
        truth[:3] = np.arange(3)[:, None]
        np.add.at(confusion, (truth, labels), 1)
        Image.fromarray(truth.astype(np.uint8)).save(tmp_path / "data/masks" / file.name)
    right = confusion.diagonal()
    expected = 100 * np.mean(right / (confusion.sum(0) + confusion.sum(1) - right))
    assert 10 < expected < 95
    file = model_file(SEGMENTOR)
    tolerance = 0.006 if file.suffix == ".pth" else 0.05
    assert scores(file, tmp_path)["mIoU"] == pytest.approx(expected, abs=tolerance)
    if file.suffix == ".pth":
        return

    stopped = mock.patch.object(OnnxModel, "__init__", side_effect=KeyError)
    with stopped as opened, pytest.raises(KeyError):
        scores(file, tmp_path)
    assert opened.call_args.kwargs["device"] == "cpu"
    with pytest.raises(swin_mm.UserError, match="export it again"):
        scores(file, tmp_path, **{"model.decode_head.align_corners": True})
