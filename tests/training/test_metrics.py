import base64
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

import swin_mm  # noqa: F401
from swin_mm.data.datasets import InstanceDataset
from swin_mm.errors import UserError
from swin_mm.evaluation.coco import CocoMetric
from swin_mm.evaluation.iou import IoUMetric

SIZE = (150, 170)


def score(metric, classes, samples):
    metric.dataset_meta = {"classes": classes}
    metric.process({}, samples)
    return metric.evaluate(len(samples))


def ellipse(box, size=SIZE):
    x1, y1, x2, y2 = box
    y, x = np.ogrid[: size[0], : size[1]]
    return ((2 * x - x1 - x2) / (x2 - x1)) ** 2 + ((2 * y - y1 - y2) / (y2 - y1)) ** 2 <= 1


def as_rle(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def detections(image_id, boxes, labels, scores, size=SIZE):
    masks = np.array([ellipse(box, size) for box in boxes], bool).reshape(-1, *size)
    found = {
        "bboxes": torch.tensor(np.reshape(boxes, (-1, 4))).float(),
        "labels": torch.tensor(labels).long(),
        "scores": torch.tensor(scores).float(),
        "masks": torch.from_numpy(masks),
    }
    return {"img_id": image_id, "ori_shape": size, "pred_instances": found}


def random_case(path, seed):
    """A file with crowds and every size of object, and noisy predictions with tied scores."""
    rng = np.random.default_rng(seed)
    images, annotations, samples = [], [], []
    for image_id in rng.permutation(50)[:12].tolist():
        corners = rng.uniform(0, 40, (rng.integers(0, 6), 2))
        boxes = np.hstack([corners, corners + rng.uniform(8, 125, (len(corners), 1))]).round(1)
        labels = rng.integers(0, 3, len(boxes))
        images.append(dict(id=image_id, file_name="", height=SIZE[0], width=SIZE[1]))
        for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
            record = dict(id=len(annotations) + 1, image_id=image_id, category_id=2 * label + 1)
            record |= dict(bbox=[*box[:2], box[2] - box[0], box[3] - box[1]])
            record |= dict(area=int(ellipse(box).sum()), iscrowd=int(rng.random() < 0.15))
            annotations.append(record | dict(segmentation=as_rle(ellipse(box))))
        guesses = np.tile(boxes, (3, 1)) + rng.uniform(-3.5, 3.5, (3 * len(boxes), 4))
        guessed = [*labels, *rng.integers(0, 4, 2 * len(boxes))]
        samples.append(detections(image_id, guesses, guessed, rng.random(len(guesses)).round(1)))
    categories = [dict(id=2 * label + 1, name=name) for label, name in enumerate("abcd")]
    content = dict(info={}, images=images, annotations=annotations, categories=categories)
    path.write_text(json.dumps(content))
    return samples


@pytest.mark.parametrize("seed", range(4))
def test_scores_and_result_files_equal_mmdets(tmp_path, seed):
    from mmdet.evaluation import CocoMetric as Stock

    samples = random_case(tmp_path / "val.json", seed)
    shared = dict(ann_file=str(tmp_path / "val.json"), metric=["bbox", "segm"], classwise=True)
    stock = score(Stock(**shared, outfile_prefix=str(tmp_path / "stock")), list("abcd"), samples)
    for sample in samples[::2]:
        found = sample["pred_instances"]
        found["masks"] = [as_rle(mask) for mask in found["masks"].numpy()]
    metric = CocoMetric(**shared, outfile_prefix=str(tmp_path / "new/ours"))
    ours = score(metric, list("abcd"), samples)
    assert ours == {key: value for key, value in stock.items() if value >= 0}
    assert 0.05 < ours["coco/segm_mAP"] < 0.95
    assert json.loads(json.dumps(metric.details))["per_class"]["segm"][3]["mAP"] is None
    for kind in ("bbox", "segm"):
        files = tmp_path / f"stock.{kind}.json", tmp_path / f"new/ours.{kind}.json"
        expected, written = (json.loads(file.read_text()) for file in files)
        assert written == sorted(expected, key=lambda entry: entry["image_id"])


def test_real_coco_from_our_dataset_scores_as_in_mmdet(shared):
    from mmdet.evaluation import CocoMetric as Stock

    dataset, rng = InstanceDataset(shared / "data/coco", "val"), np.random.default_rng(0)
    samples = []
    for info in map(dataset.get_data_info, range(len(dataset))):
        truth, size = info["instances"], (info["height"], info["width"])
        boxes = np.reshape([o["bbox"] for o in truth], (-1, 4)) + rng.uniform(
            -3, 3, (len(truth), 4)
        )
        outlines = [o["mask"] for o in truth]
        masks = [
            coco_mask.merge(coco_mask.frPyObjects([np.add(p, 1.2).tolist() for p in own], *size))
            if isinstance(own, list)
            else own
            for own in outlines
        ]
        found = dict(
            bboxes=torch.tensor(boxes).float(), scores=torch.tensor(rng.random(len(truth)))
        )
        found |= dict(labels=torch.tensor([o["bbox_label"] for o in truth]).long(), masks=masks)
        samples.append(dict(info, ori_shape=size, pred_instances=found))
    classes, kinds = dataset.metainfo["classes"], ["bbox", "segm"]
    ann_file = str(shared / "data/coco/annotations/instances_val2017.json")
    ours = score(CocoMetric(metric=kinds), classes, samples)
    assert ours == score(CocoMetric(ann_file, kinds), classes, samples)
    assert ours == score(Stock(ann_file, kinds), classes, samples)


def test_a_file_is_matched_by_name_and_may_number_from_0(tmp_path):
    content = {
        "images": [dict(id=0, file_name="a.jpg")],
        "categories": [dict(id=0, name="dog"), dict(id=1, name="cat")],
        "annotations": [dict(id=0, image_id=0, category_id=1, bbox=[5, 5, 20, 20])],
    }
    (path := tmp_path / "val.json").write_text(json.dumps(content))
    samples = [detections(0, [[5, 5, 25, 25]], [0], [0.9])]
    scores = score(CocoMetric(path, ["bbox", "segm"]), ["cat", "dog"], samples)
    assert scores == {f"coco/bbox_mAP{key}": 1 for key in ("", "_50", "_75", "_s")}
    with pytest.raises(UserError, match="no class named cow"):
        score(CocoMetric(path), ["cat", "cow"], samples)

    del content["annotations"]
    path.write_text(json.dumps(content))
    metric = CocoMetric(path, format_only=True, outfile_prefix=str(tmp_path / "out"))
    assert score(metric, ["cat", "dog"], samples) == {}
    assert json.loads((tmp_path / "out.bbox.json").read_text())[0]["category_id"] == 1


def test_no_detections_score_0():
    truth = [dict(bbox=[5, 5, 25, 25], bbox_label=0, mask=as_rle(ellipse([5, 5, 25, 25])))]
    samples = [detections(0, [], [], []) | {"instances": truth}]
    scores = score(CocoMetric(metric=["bbox", "segm"]), ["a"], samples)
    assert scores["coco/bbox_mAP"] == scores["coco/segm_mAP"] == 0


def test_the_worst_image_comes_first_and_weak_detections_do_not_count():
    near, far = [5, 5, 25, 25], [60, 60, 90, 90]
    cases = [([near, far], [0.9, 0.1]), ([far], [0.95]), ([near, far], [0.8, 0.85])]
    samples = [
        detections(9 - n, boxes, [0] * len(boxes), scores)
        | {"instances": [dict(bbox=near, bbox_label=0)], "img_path": f"{n}.jpg"}
        for n, (boxes, scores) in enumerate(cases)
    ]
    score(metric := CocoMetric(), ["a"], samples)
    worst = metric.details["worst"]
    assert [(w["path"], w["index"]) for w in worst] == [("1.jpg", 1), ("2.jpg", 2), ("0.jpg", 0)]
    assert [w["score"] for w in worst] == pytest.approx([0, 2 / 3, 1])
    assert worst[2]["prediction"]["boxes"] == worst[2]["truth"]["boxes"] == [near]


def label_maps(count=12):
    generator = torch.Generator().manual_seed(0)
    samples = []
    for n in range(count):
        truth, noise = torch.randint(3, (2, 1, 60, 90), generator=generator)
        guess = truth.where(torch.rand(truth.shape, generator=generator) > n / count, noise)
        truth[0, :3] = 255
        samples.append(
            {"img_path": f"{n}.png", "gt_sem_seg": {"data": truth}, "pred_sem_seg": {"data": guess}}
        )
    return samples


def test_iou_equals_mmsegs():
    from mmseg.evaluation import IoUMetric as Stock

    kinds, samples = ["mIoU", "mDice", "mFscore"], label_maps()
    stock = score(Stock(iou_metrics=kinds), list("abcd"), samples)
    metric = IoUMetric(kinds)
    assert score(metric, list("abcd"), samples) == pytest.approx(stock, abs=1e-4)
    details = json.loads(json.dumps(metric.details, allow_nan=False))
    assert details["per_class"][3]["IoU"] is None
    truth, guess = (
        torch.cat([s[k]["data"] for s in samples]) for k in ("gt_sem_seg", "pred_sem_seg")
    )
    assert details["confusion"][1][2] == ((truth == 1) & (guess == 2)).sum()
    assert [w["index"] for w in details["worst"]] == [11, 10, 9, 8, 7, 6]
    stored = io.BytesIO(base64.b64decode(details["worst"][0]["prediction"]))
    assert np.array_equal(Image.open(stored), guess[11])


def test_a_label_that_is_no_class_is_an_error():
    samples = label_maps()
    samples[4]["gt_sem_seg"]["data"][0, 5, 5] = 7
    with pytest.raises(UserError, match=r"4\.png has label 7"):
        score(IoUMetric(), list("abc"), samples)


def both_results(folder, rank=0, ranks=1):
    """Scores and details, with samples dealt out and padded as mmengine's sampler does."""
    path = folder / f"val{ranks}{rank}.json"
    cases = [random_case(path, 0)[:11], label_maps()[:0:-1]]
    results = []
    for metric, samples in zip([CocoMetric(path, "segm"), IoUMetric()], cases, strict=True):
        metric.dataset_meta = {"classes": list("abcd")}
        metric.process({}, (samples + samples[: ranks - 1])[rank::ranks])
        results.append([metric.evaluate(len(samples)), metric.details])
    return results


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, f"{n}"], cwd=tmp_path) for n in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / f"{rank}.out").read_text()) for rank in range(2))
    assert first == both_results(tmp_path)
    assert [scores for scores, _ in first] == [scores for scores, _ in second]


if __name__ == "__main__":  # one rank of the test above
    rank, folder = int(sys.argv[1]), Path.cwd()
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    (folder / f"{rank}.out").write_text(json.dumps(both_results(folder, rank, 2)))
