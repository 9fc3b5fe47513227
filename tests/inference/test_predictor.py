import io
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from swin_mm.errors import UserError
from swin_mm.inference import Predictor

SEGMENTOR, DETECTOR = "upernet_swin-t", "mask-rcnn_swin-t"


@pytest.fixture(scope="module")
def predictor(checkpoint):
    return cache(lambda name: Predictor(checkpoint(name), device="cpu"))


@pytest.fixture
def file(tmp_path, photo):
    Image.fromarray(photo(0, 75, 131)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def assert_as_stock(result, sample):
    if "pred_sem_seg" in sample:
        assert len(np.unique(result.labels)) > 1
        assert (result.labels != sample.pred_sem_seg.data[0].numpy()).mean() < 1e-3
        return
    stock = sample.pred_instances[sample.pred_instances.scores.argsort(descending=True)]
    assert len(result) == len(stock) > 0
    assert result.labels.tolist() == stock.labels.tolist()
    np.testing.assert_allclose(result.scores, stock.scores, atol=1e-4)
    np.testing.assert_allclose(result.boxes, stock.bboxes, atol=0.01)
    assert (result.masks is None) == ("masks" not in stock)
    if result.masks is not None:
        assert (np.array(result.masks) != stock.masks.numpy()).sum() < 1e-3 * stock.masks.sum()


@pytest.mark.parametrize(
    "name", [SEGMENTOR, DETECTOR, "cascade-mask-rcnn_swin-t", "cascade-rcnn_swin-t"]
)
def test_stock_modules_load_our_checkpoints_and_predict_the_same(
    name, predictor, checkpoint, small_config, stock_prediction, file
):
    assert_as_stock(
        predictor(name)(file), stock_prediction(small_config(name), checkpoint(name), file)
    )


@pytest.mark.parametrize("name", [SEGMENTOR, DETECTOR])
def test_a_stock_config_with_only_our_backbone(
    name, checkpoint, small_config, as_stock, stock_prediction, file
):
    config = as_stock(small_config(name))
    config.model.backbone.type = "swin_mm.SwinTransformer"
    result = Predictor(checkpoint(name), config)(file)
    assert_as_stock(result, stock_prediction(config, checkpoint(name), file))


def one_stage(config):
    config.model.pop("roi_head"), config.model.pop("train_cfg")
    rpn = config.model.pop("rpn_head")
    head = dict(type="RetinaHead", num_classes=3, in_channels=16, feat_channels=16, stacked_convs=1)
    config.model.update(
        type="RetinaNet", bbox_head=head | {"anchor_generator": rpn.anchor_generator}
    )
    config.model.test_cfg = config.model.test_cfg.rcnn | {"nms_pre": 50, "min_bbox_size": 0}


def scored_masks(config):
    config.model.type = "MaskScoringRCNN"
    head = dict(
        type="MaskIoUHead", in_channels=16, conv_out_channels=16, fc_out_channels=8, num_classes=3
    )
    config.model.roi_head.update(type="MaskScoringRoIHead", mask_iou_head=head)


def padded_in_the_pipeline(config):
    pipeline = config.test_dataloader.dataset.pipeline
    pipeline[1] = dict(type="Resize", scale=(127, 126), keep_ratio=False, interpolation="bicubic")
    pipeline.insert(2, dict(type="Pad", size=(128, 128), pad_val=dict(img=(114, 114, 114))))
    config.model.data_preprocessor.update(bgr_to_rgb=False, std=[50, 60, 70])


def sliding(config):
    config.model.test_cfg = dict(mode="slide", crop_size=(64, 96), stride=(40, 50))


def padded_in_the_preprocessor(config):
    config.model.data_preprocessor.update(test_cfg=dict(size_divisor=64), pad_val=1)
    config.model.decode_head.align_corners = True


def another_head(config):
    config.model.decode_head.pop("pool_scales")
    config.model.decode_head.type = "SegformerHead"


def one_logit(config):
    config.model.pop("auxiliary_head")
    config.model.decode_head.update(num_classes=2, out_channels=1, threshold=0.45)


@pytest.mark.parametrize(
    ("name", "change"),
    [(DETECTOR, change) for change in (one_stage, scored_masks, padded_in_the_pipeline)]
    + [
        (SEGMENTOR, change)
        for change in (sliding, padded_in_the_preprocessor, another_head, one_logit)
    ],
)
def test_other_configs_predict_as_their_test_does(
    name, change, small_config, as_stock, save_checkpoint, stock_prediction, file, tmp_path
):
    config = as_stock(small_config(name))
    change(config)
    names = "ab" if change is one_logit else "abc"
    path = save_checkpoint(config, tmp_path / "theirs.pth", {"CLASSES": list(names)}, stamped=False)
    assert_as_stock(Predictor(path, config)(file), stock_prediction(config, path, file))


def test_every_kind_of_input_gives_the_same_result_whatever_comes_with_it(predictor, photo, file):
    run, pixels = predictor(DETECTOR), photo(0, 75, 131)
    exif = Image.Exif()
    exif[0x0112] = 6  # stored a quarter turn anticlockwise
    Image.fromarray(np.rot90(pixels)).save(file.with_name("turned.png"), exif=exif)
    expected = run(pixels)
    results = [
        run(str(file)),
        run(Image.open(io.BytesIO(file.read_bytes()))),
        run([photo(1, 200, 40), pixels])[1],
        *run(file.parent),
        *run(file.parent / "t*.png"),
    ]
    assert [result.path and result.path.stem for result in results] == [
        "photo",
        None,
        None,
        "photo",
        "turned",
        "turned",
    ]
    assert all(result.to_coco() == expected.to_coco() for result in results)


def test_a_stream_is_lazy_and_survives_a_reused_buffer(predictor, photo):
    buffer, drawn = photo(0), []

    def frames():
        for seed in range(100):
            buffer[:] = photo(seed)
            drawn.append(seed)
            yield buffer

    first = next(predictor(SEGMENTOR).stream(frames()))
    assert len(drawn) == 2
    assert np.array_equal(first.labels, predictor(SEGMENTOR)(photo(0)).labels)


def test_an_unreadable_image_raises_or_is_handed_over(predictor, file):
    inputs, errors = (
        [file.with_name("gone.png"), np.zeros((3, 9, 9)), file],
        [],
    )
    results = list(predictor(SEGMENTOR).stream(inputs, on_error=errors.append))
    assert [result.path for result in results] == [file]
    for error, cause in zip(errors, ("gone.png", "(3, 9, 9)"), strict=True):
        assert cause in str(error)
    with pytest.raises(UserError, match=r"gone\.png"):
        predictor(SEGMENTOR)(inputs)


@pytest.mark.parametrize(
    ("option", "cause"), [({"device": "gpu"}, "device 'gpu'"), ({"tile": 8}, "64 or more")]
)
def test_a_wrong_option_is_named(checkpoint, option, cause):
    with pytest.raises(UserError, match=cause):
        Predictor(checkpoint(SEGMENTOR), **option)


def test_mixed_precision_stays_close(predictor, checkpoint, file, monkeypatch):
    monkeypatch.setattr("swin_mm.inference.predictor.amp_dtype", lambda device: torch.bfloat16)
    rough = Predictor(checkpoint(SEGMENTOR), device="cpu", amp=True)(file)
    assert 0 < (rough.labels != predictor(SEGMENTOR)(file).labels).mean() < 0.05


@pytest.mark.parametrize("name", [SEGMENTOR, "mask-rcnn_swin-t"])
def test_an_image_of_one_row_keeps_it(predictor, name):
    assert predictor(name)(np.zeros((1, 900, 3), np.uint8)).draw().width == 900
