import json

import pytest
import torch

from swin_mm import catalog
from swin_mm.errors import UserError
from swin_mm.inference.loading import resolve
from swin_mm.models.building import build_model

SEGMENTOR, DETECTOR = "upernet_swin-t", "mask-rcnn_swin-t"


def foreign(path, key, outputs, **meta):
    """Someone else's checkpoint, with just enough in it to tell its classes."""
    torch.save({"state_dict": {key: torch.zeros(outputs)}, "meta": meta}, path)
    return path


def detector(tmp_path, classes, **meta):
    return foreign(tmp_path / "theirs.pth", "roi_head.bbox_head.fc_cls.bias", classes + 1, **meta)


def segmentor(tmp_path, classes, **meta):
    return foreign(tmp_path / "theirs.pth", "decode_head.conv_seg.bias", classes, **meta)


def classes_of(*arguments):
    meta = resolve(*arguments)[1]["meta"]["dataset_meta"]
    return dict(zip(meta["classes"], meta["class_ids"], strict=True))


def test_our_checkpoint_describes_itself_and_builds_without_drawing_weights(checkpoint):
    config, contents = resolve(checkpoint(SEGMENTOR))
    assert classes_of(checkpoint(SEGMENTOR)) == {"cat": 3, "dog": 7, "Vögel": 200}
    before = torch.get_rng_state()
    model = build_model(config, contents)
    assert torch.equal(torch.get_rng_state(), before)
    assert all(torch.equal(contents["state_dict"][k], v) for k, v in model.state_dict().items())


def test_a_foreign_checkpoint_needs_a_model_and_a_backbone_needs_training(tmp_path):
    with pytest.raises(UserError, match="--model"):
        resolve(detector(tmp_path, 80))
    with pytest.raises(UserError, match="no trained heads"):
        resolve(foreign(tmp_path / "imagenet.pth", "patch_embed.proj.bias", 96), DETECTOR)


def test_a_file_without_names_takes_the_datasets_names_and_real_ids(tmp_path):
    coco = classes_of(detector(tmp_path, 80), DETECTOR)
    assert (coco["person"], coco["stop sign"], coco["dining table"], coco["toothbrush"]) == (
        1,
        13,
        67,
        90,
    )
    ade = classes_of(segmentor(tmp_path, 150), SEGMENTOR)
    assert (ade["wall"], ade["sky"], ade["flag"]) == (1, 3, 150)


def test_cocos_ids_are_those_of_its_annotation_file(tmp_path, shared):
    categories = json.loads(next(shared.glob("data/coco/annotations/*val*")).read_text())[
        "categories"
    ]
    names = [category["name"].replace(" ", "_") for category in categories]  # as mmdet 2 spelt them
    found = classes_of(detector(tmp_path, 80, CLASSES=names), DETECTOR)
    assert list(found.values()) == [category["id"] for category in categories]


@pytest.mark.parametrize("meta", [{}, {"CLASSES": ["only one"]}])
def test_names_of_another_count_are_never_borrowed(tmp_path, meta):
    with pytest.raises(UserError, match=r"predicts 5 classes.*names 80"):
        resolve(detector(tmp_path, 5, **meta), DETECTOR)


def test_a_fine_tuned_file_sizes_the_heads_and_keeps_clear_of_the_configs_ids(tmp_path):
    file = segmentor(tmp_path, 2, CLASSES=["road", "car"])
    config, _ = resolve(file, SEGMENTOR)
    assert config.model.decode_head.num_classes == config.model.auxiliary_head.num_classes == 2
    assert classes_of(file, SEGMENTOR) == {"road": 0, "car": 1}  # ADE20K's shift is not theirs
    shifted = segmentor(
        tmp_path, 2, dataset_meta={"classes": ["road", "car"], "reduce_zero_label": True}
    )
    assert classes_of(shifted, SEGMENTOR) == {"road": 1, "car": 2}


def test_category_ids_come_from_the_configs_annotation_file(tmp_path, tiny_config):
    (tmp_path / "val.json").write_text(
        '{"categories": [{"id": 9, "name": "b"}, {"id": 0, "name": "a"}]}'
    )
    config = tiny_config(DETECTOR)
    config.test_dataloader.dataset.update(
        data_root=str(tmp_path), ann_file="val.json", metainfo={"classes": ("a", "b")}
    )
    assert classes_of(detector(tmp_path, 2), config) == {"a": 0, "b": 9}


def test_a_short_name_stands_for_its_config_and_published_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "published_weights", {DETECTOR: detector(tmp_path, 80)}.get)
    config, contents = resolve(DETECTOR)
    assert (config.model.backbone.embed_dims, config.model.backbone.init_cfg) == (96, None)
    assert contents["meta"]["dataset_meta"]["classes"][0] == "person"


def test_a_model_without_published_weights_says_so():
    with pytest.raises(UserError, match="no published weights"):
        resolve("upernet_shuffle-t")
