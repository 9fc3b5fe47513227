import errno
import gc
import os
import pkgutil
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test workers share the cores

import pytest
import torch
from hypothesis import HealthCheck, settings
from mmengine.registry import DefaultScope

from swin_mm.data.shapes import write_shapes
from swin_mm.models import family_of
from swin_mm.openmmlab.config import load_config

gc.set_threshold(100_000)  # as our commands do
# Autograd counts devices at its first pass. After torch.export it would find a fake GPU, and start
# threads that forbid the forks of later tests.
torch.ones((), requires_grad=True).backward()
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def no_default_scope():
    """A runner leaves its scope set for the whole process; each file starts without one."""
    DefaultScope._instance_dict.clear()


@pytest.fixture(scope="session")
def shared():
    """Real datasets and reference outputs, which may not be redistributed."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the real data in ../shared")
    return folder


def shrink_queries(config, widths):
    """Two heads of 32 channels, which the CPU kernels take."""
    head = config.model.get("panoptic_head") or config.model.decode_head
    head.update(in_channels=widths, feat_channels=64, out_channels=64, num_queries=12)
    (head.get("train_cfg") or config.model.train_cfg).num_points = 200
    for part, layers in ((head.pixel_decoder.encoder, 1), (head.transformer_decoder, 3)):
        part.num_layers = layers
        for name, layer in part.layer_cfg.items():
            if name != "_scope_":
                layer.embed_dims = 64
                layer.update({"feedforward_channels": 64} if "ffn" in name else {"num_heads": 2})
    head.positional_encoding.num_feats = head.pixel_decoder.positional_encoding.num_feats = 32
    family_of(config).set_classes(3)
    if "decode_head" in config.model:
        config.model.data_preprocessor.size = (64, 64)
    else:
        config.model.test_cfg.max_per_image = 12
        config.model.data_preprocessor.batch_augments = None
    return config


def shrink(name, wide=False):
    """A catalog config with a tiny model of three classes and random weights.

    Only a `wide` one has enough channels for the CPU kernels.
    """
    config = load_config(name)
    model, widths = config.model, [16 << stage + wide for stage in range(4)]
    channels = 64 if wide else 16
    model.backbone.update(
        embed_dims=widths[0], depths=[2, 2, 2, 2], num_heads=[1, 2, 4, 8], init_cfg=None
    )
    if "mask2former" in name:
        return shrink_queries(config, widths)
    if "retinanet" in name:
        model.neck.update(in_channels=widths[1:], out_channels=channels)
        model.bbox_head.update(in_channels=channels, feat_channels=channels, stacked_convs=1)
        model.bbox_head.num_classes = 3
        model.test_cfg.score_thr = 0.001  # below its prior
        return config
    if "decode_head" in model:
        model.decode_head.update(in_channels=widths, channels=channels, num_classes=3)
        model.auxiliary_head.update(in_channels=widths[2], channels=channels, num_classes=3)
        model.data_preprocessor.size = (64, 64)
        return config

    def each(part):
        return part if isinstance(part, list) else [part] if part else []

    roi_head = model.roi_head
    model.neck.update(in_channels=widths, out_channels=channels)
    model.rpn_head.update(in_channels=channels, feat_channels=channels)
    for extractor in each(roi_head.bbox_roi_extractor) + each(roi_head.get("mask_roi_extractor")):
        extractor.out_channels = channels
    for head in each(roi_head.bbox_head) + each(roi_head.get("mask_head")):
        head.update(in_channels=channels, conv_out_channels=channels, num_classes=3)
    for head in each(roi_head.bbox_head):
        head.fc_out_channels = 32
    for stage in each(model.train_cfg.rcnn):
        stage.sampler.num = 32
    for proposals in (model.train_cfg.rpn_proposal, model.test_cfg.rpn):
        proposals.update(nms_pre=100, max_per_img=50)
    return config


@pytest.fixture(scope="session")
def tiny_config():
    return shrink


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """`tiny_config` as a file, for the commands."""
    folder = tmp_path_factory.mktemp("configs")

    def write(name):
        path = folder / f"{name}.py"
        path.write_text("".join(f"{k} = {v!r}\n" for k, v in shrink(name).to_dict().items()))
        return str(path)

    return write


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A few of the demo's images, with their labels."""
    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, {"train": 5, "val": 2, "test": 1})
    return folder


@pytest.fixture(scope="session")
def onnxruntime():
    return pytest.importorskip("onnxruntime", reason="ONNX Runtime has no Python 3.15 build yet")


@pytest.fixture(scope="session")
def traced():
    """traced(function, image): what torch.export records of it, for images of any size."""

    class Graph(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, image):
            return self.function(image)

    def trace(function, image):
        sides = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
        # As in ONNX export, a side of 1 is no special case, and guards are not checked.
        with torch.no_grad(), torch.fx.experimental._config.patch(backed_size_oblivious=True):
            program = torch.export.export(Graph(function), (image,), dynamic_shapes=[sides])
        module = program.module(check_guards=False)
        module.validate_inputs = False
        return module

    return trace


@pytest.fixture
def bar(monkeypatch):
    """bar(folder): it can be listed but not entered, as with mode 444, even by root."""

    def close(folder):
        def guarded(function):
            def call(path, *args, **options):
                if isinstance(path, str | os.PathLike) and folder in Path(path).parents:
                    raise PermissionError(errno.EACCES, "Permission denied", os.fspath(path))
                return function(path, *args, **options)

            return call

        for name in ("os.stat", "io.open", "builtins.open"):
            monkeypatch.setattr(name, guarded(pkgutil.resolve_name(name)))

    return close


@pytest.fixture(params=[True, False], ids=["our matmul", "torch's matmul"])
def either_matmul(request):
    """Both kinds of CPU with bfloat16. Any other computes the same, slowly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("swin_mm.ops.dispatch._mkl_is_slow", lambda: request.param)
        patch.setattr("swin_mm.ops.dispatch.has_bfloat16", lambda: True)
        yield


@pytest.fixture
def threads():
    """threads(count) sets torch's, until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
