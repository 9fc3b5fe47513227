import pytest
from mmengine.config import Config

from swin_mm import UserError
from swin_mm.models import family_of, find_family


def stock(name):
    library, _, path = name.partition("::")
    package = __import__(library).__path__[0]
    return Config.fromfile(f"{package}/.mim/configs/{path}.py")


@pytest.mark.parametrize(
    ("name", "task", "heads"),
    [
        ("mmdet::htc/htc_r50_fpn_1x_coco", "instance", [80] * 6),  # not its 183 kinds of stuff
        ("mmdet::solov2/solov2_r50_fpn_1x_coco", "instance", [80]),
        ("mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco", "instance", []),
        ("mmdet::rtmdet/rtmdet-ins_s_8xb32-300e_coco", "instance", [80]),
        ("mmdet::ms_rcnn/ms-rcnn_r50_fpn_1x_coco", "instance", [80] * 3),
        ("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco", "box", [80]),
        ("mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco", "box", [80]),
        ("mmdet::detr/detr_r50_8xb2-150e_coco", "box", [80]),
        ("mmseg::ocrnet/ocrnet_hr18_4xb4-80k_ade20k-512x512", "semantic", [150] * 2),
    ],
)
def test_stock_models_are_known_by_their_class(name, task, heads):
    family = family_of(stock(name))
    assert (family.task, [head["num_classes"] for head in family.heads()]) == (task, heads)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("mmdet::panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco", "PanopticFPN"),
        ("mmdet::maskformer/maskformer_r50_ms-16xb1-75e_coco", "MaskFormer"),
        ("mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco-panoptic", "Mask2Former"),
        ("mmdet::rpn/rpn_r50_fpn_1x_coco", "RPN"),
    ],
)
def test_models_that_predict_something_else_are_refused_by_name(name, kind):
    with pytest.raises(UserError, match=f"takes {kind} for neither"):
        family_of(stock(name))


def test_a_type_is_never_imported(capsys):
    assert find_family({"model": {"type": "this"}, "default_scope": "this"}) is None
    assert not capsys.readouterr().out  # that module prints a poem
