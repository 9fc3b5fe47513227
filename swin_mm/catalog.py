"""Short model names, with their configs and what their authors published."""

from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from swin_mm.errors import UserError, require_access

_PACKAGE = Path(__file__).parent
# A wheel carries the configs inside the package; a checkout keeps them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_RELEASES = "https://github.com/SwinTransformer/storage/releases/download"
_OPENMMLAB = "https://download.openmmlab.com"
_ON_COCO = "mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco"
_ON_ADE = "mask2former_swin-t_8xb2-160k_ade20k-512x512"
_SWIN, _SHUFFLE, _ZOO = "Swin authors", "Shuffle paper", "OpenMMLab"


@dataclass(frozen=True)
class Model:
    config: str  # under CONFIGS
    parameters: int  # millions, with the published data set's classes
    scores: str = ""  # as published; none of them is our measurement
    credit: str = ""
    weights: str | None = None


def _mask(backbone: str, schedule: str = "3x") -> str:
    return f"mask_rcnn/mask-rcnn_{backbone}_fpn_{schedule}_coco.py"


def _cascade(backbone: str, head: str = "cascade-mask-rcnn") -> str:
    return f"cascade_rcnn/{head}_{backbone}_fpn_3x_coco.py"


def _uper(backbone: str, crop: int = 512) -> str:
    return f"upernet/upernet_{backbone}_160k_ade20k-{crop}x{crop}.py"


def _coco(box: float, mask: float) -> str:
    return f"COCO box AP {box}, mask AP {mask}"


def _detector(name: str) -> str:
    return f"{_RELEASES}/v1.0.2/{name}_patch4_window7.pth"


def _segmentor(size: str) -> str:
    return f"{_RELEASES}/v1.0.1/upernet_swin_{size}_patch4_window7_512x512.pth"


# fmt: off
MODELS = {
    "mask-rcnn_swin-t": Model(
        _mask("swin-t"), 48, _coco(46.0, 41.6), _SWIN, _detector("mask_rcnn_swin_tiny")),
    "mask-rcnn_swin-t_fpn_1x": Model(
        _mask("swin-t", "1x"), 48, _coco(43.7, 39.8), _SWIN,
        f"{_RELEASES}/v1.0.3/mask_rcnn_swin_tiny_patch4_window7_1x.pth"),
    "mask-rcnn_swin-s": Model(
        _mask("swin-s"), 69, _coco(48.5, 43.3), _SWIN, _detector("mask_rcnn_swin_small")),
    "mask-rcnn_shuffle-t": Model(_mask("shuffle-t"), 48),
    "mask-rcnn_shuffle-t_fpn_1x": Model(_mask("shuffle-t", "1x"), 48),
    "mask-rcnn_shuffle-s": Model(_mask("shuffle-s"), 70),
    "cascade-mask-rcnn_swin-t": Model(
        _cascade("swin-t"), 86, _coco(50.4, 43.7), _SWIN,
        _detector("cascade_mask_rcnn_swin_tiny")),
    "cascade-mask-rcnn_swin-s": Model(
        _cascade("swin-s"), 107, _coco(51.9, 45.0), _SWIN,
        _detector("cascade_mask_rcnn_swin_small")),
    "cascade-mask-rcnn_swin-b": Model(
        _cascade("swin-b"), 145, _coco(51.9, 45.0), _SWIN,
        _detector("cascade_mask_rcnn_swin_base")),
    "cascade-mask-rcnn_shuffle-t": Model(_cascade("shuffle-t"), 86, _coco(50.8, 44.1), _SHUFFLE),
    "cascade-mask-rcnn_shuffle-s": Model(_cascade("shuffle-s"), 107, _coco(51.9, 44.9), _SHUFFLE),
    "cascade-mask-rcnn_shuffle-b": Model(_cascade("shuffle-b"), 146, _coco(52.2, 45.3), _SHUFFLE),
    "cascade-rcnn_swin-t": Model(_cascade("swin-t", "cascade-rcnn"), 78),
    "cascade-rcnn_shuffle-t": Model(_cascade("shuffle-t", "cascade-rcnn"), 78),
    "retinanet_swin-t": Model("retinanet/retinanet_swin-t_fpn_1x_coco.py", 38),
    "retinanet_shuffle-t": Model("retinanet/retinanet_shuffle-t_fpn_1x_coco.py", 39),
    "mask2former_swin-t": Model(
        "mask2former/mask2former_swin-t_50e_coco.py", 47, _coco(47.7, 44.7), _ZOO,
        f"{_OPENMMLAB}/mmdetection/v3.0/mask2former/{_ON_COCO}/{_ON_COCO}_20220508_091649-01b0f990.pth"),
    "mask2former_shuffle-t": Model("mask2former/mask2former_shuffle-t_50e_coco.py", 48),
    "mask2former-semantic_swin-t": Model(
        "mask2former/mask2former-semantic_swin-t_160k_ade20k-512x512.py", 47, "ADE20K mIoU 48.66",
        _ZOO,
        f"{_OPENMMLAB}/mmsegmentation/v0.5/mask2former/{_ON_ADE}/{_ON_ADE}_20221203_234230-7d64e5dd.pth"),
    "mask2former-semantic_shuffle-t": Model(
        "mask2former/mask2former-semantic_shuffle-t_160k_ade20k-512x512.py", 48),
    "upernet_swin-t": Model(_uper("swin-t"), 60, "ADE20K mIoU 44.51", _SWIN, _segmentor("tiny")),
    "upernet_swin-s": Model(_uper("swin-s"), 81, "ADE20K mIoU 47.64", _SWIN, _segmentor("small")),
    "upernet_swin-b": Model(_uper("swin-b"), 121, "ADE20K mIoU 48.13", _SWIN, _segmentor("base")),
    "upernet_swin-l": Model(_uper("swin-l", 640), 234, "ADE20K mIoU 52.05", _SWIN),
    "upernet_shuffle-t": Model(_uper("shuffle-t"), 60),
    "upernet_shuffle-s": Model(_uper("shuffle-s"), 82),
    "upernet_shuffle-b": Model(_uper("shuffle-b"), 122),
}
# fmt: on


def _find(model: str | Path) -> Model | None:
    """The entry with this short name, or with this config's file name."""
    by_file = {Path(entry.config).stem: entry for entry in MODELS.values()}
    return MODELS.get(str(model)) or by_file.get(Path(model).name.removesuffix(".py"))


def config_path(model: str | Path) -> Path:
    """The config file that a path or a short name stands for."""
    if Path(model).is_file():
        return Path(model)
    if entry := _find(model):
        return CONFIGS / entry.config
    require_access(model)
    close = get_close_matches(str(model), MODELS, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    raise UserError(
        f"'{model}' is neither a config file nor a model's name. "
        f"{hint}`swin-mm list` shows the names."
    )


def published_weights(model: str | Path) -> str:
    """The address of the COCO or ADE20K weights that a model's authors released."""
    entry = _find(model)
    if entry is None or entry.weights is None:
        raise UserError(f"{model} has no published weights; `swin-mm list` shows which models do.")
    return entry.weights
