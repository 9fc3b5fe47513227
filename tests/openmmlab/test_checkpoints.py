"""Stock runners, apis and inferencers, after `import swin_mm`."""

import copy
import re

import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, init_detector
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.registry import MODELS, init_default_scope
from mmengine.runner import Runner, checkpoint
from mmseg.apis import MMSegInferencer, init_model

from swin_mm import UserError
from swin_mm.registry import BACKBONES

BACKBONE = dict(type="swin_mm.SwinTransformer", embed_dims=8, depths=[1] * 4, num_heads=[1] * 4)


def authors_layout(weights):
    """Our tensors as the paper's code names and orders them."""
    names = {
        r"\bstages\.": "layers.",
        r"w_msa\.": "",
        r"ffn\.layers\.0\.0": "mlp.fc1",
        r"ffn\.layers\.1": "mlp.fc2",
        r"\.projection\.": ".proj.",
    }
    theirs = {}
    for key, value in weights.items():
        if ".downsample." in key:  # they concatenate x[0::2, 0::2], x[1::2, 0::2], x[0::2, 1::2]...
            value = torch.cat([value[..., start::4] for start in (0, 2, 1, 3)], -1)
        for ours, name in names.items():
            key = re.sub(ours, name, key)
        theirs[key] = value
    return theirs


def randomised(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return model


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


class Toy(BaseModel):
    def __init__(self, backbone=None, classes=2, init_cfg=None):
        super().__init__(init_cfg=init_cfg)
        self.backbone = BACKBONES.build(BACKBONE | backbone) if backbone is not None else None
        self.decode_head = torch.nn.ModuleDict({"conv_seg": torch.nn.Linear(1, classes)})

    def forward(self, inputs, mode):
        outputs = self.decode_head.conv_seg(inputs)
        return {"loss": outputs.square().mean()} if mode == "loss" else list(outputs)


class Data(list):
    metainfo = {"classes": ("cat", "dog")}


def runner(model, folder, iterations=2, lr=0.0, **options):
    def loader():
        return torch.utils.data.DataLoader(Data([{"inputs": torch.ones(1)}] * 2))

    return Runner(
        model,
        str(folder),
        train_dataloader=loader(),
        train_cfg=dict(by_epoch=False, max_iters=iterations),
        optim_wrapper=dict(optimizer=dict(type="SGD", lr=lr, momentum=0.9)),
        param_scheduler=dict(type="MultiStepLR", milestones=[3], end=4, by_epoch=False),
        test_dataloader=loader(),
        test_cfg={},
        test_evaluator=[],
        default_hooks=dict(checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=2)),
        experiment_name=f"{folder.name}{id(model)}",
        log_level="ERROR",
        **options,
    )


@pytest.fixture(autouse=True)
def quick_runners(monkeypatch):
    monkeypatch.setattr(Runner, "_log_env", lambda self, cfg: None)  # it runs compilers


def test_a_stock_run_resumes_and_executes_no_stored_text(tmp_path):
    first = Toy()
    whole = runner(copy.deepcopy(first), tmp_path / "whole", 4, lr=0.1).train()
    runner(first, tmp_path, lr=0.1).train()
    saved = checkpoint._load_checkpoint(str(tmp_path / "iter_2.pth"))
    saved["meta"]["config"] = f"open({str(tmp_path / 'ran')!r}, 'w')"
    torch.save(saved, tmp_path / "iter_2.pth")
    resumed = runner(Toy(), tmp_path, 4, lr=0.1, resume=True)
    assert_same(resumed.train(), whole)
    assert len(resumed.message_hub.get_scalar("train/loss").data[0]) == 4
    assert not (tmp_path / "ran").exists()


def test_other_models_keep_stock_key_handling(tmp_path):
    torch.save({"decode_head.conv_seg.bias": torch.ones(2), "x": torch.ones(1)}, tmp_path / "w.pth")
    checkpoint.load_checkpoint(model := Toy(), str(tmp_path / "w.pth"))
    assert model.decode_head.conv_seg.bias.tolist() == [1, 1]


@pytest.mark.parametrize("address", ["https://host.invalid/w.pth", "torchvision://resnet18"])
def test_downloads_are_not_unpickled_freely(address, tmp_path, monkeypatch):
    torch.save({"x": print}, tmp_path / "w.pth")
    monkeypatch.setattr("swin_mm.weights.download._from_url", lambda url: tmp_path / "w.pth")
    with pytest.raises(UserError, match="Python object"):
        checkpoint.load_checkpoint(Toy(), address)


@pytest.fixture
def published(tmp_path):
    """A whole model in the authors' layout, trained on classes other than `Data`'s."""
    model = randomised(Toy({}))
    meta = {"CLASSES": ("sky", "road")}
    torch.save({"state_dict": authors_layout(model.state_dict()), "meta": meta}, tmp_path / "w.pth")
    return model, str(tmp_path / "w.pth")


def test_load_from_starts_training_without_the_imagenet_weights(published, tmp_path):
    source, path = published
    model = Toy(dict(pretrained="https://drive.google.com/drive/folders/abc"))
    head = copy.deepcopy(model.decode_head)
    runner(model, tmp_path, load_from=path).train()
    assert_same(model.backbone, source.backbone)
    assert_same(model.decode_head, head)


@pytest.mark.parametrize("hooks", [[], [dict(type="EMAHook")]], ids=["plain", "EMA"])
def test_testing_loads_all_or_nothing(hooks, published, tmp_path):
    source, path = published
    tested = runner(model := Toy({}), tmp_path, load_from=path, custom_hooks=hooks)
    tested.test()
    for hook in tested.hooks:
        if hasattr(hook, "ema_model"):
            assert_same(hook.ema_model.module, source)
    assert_same(model, source)


@pytest.mark.parametrize(("verb", "resume"), [("test", False), ("train", True)])
def test_only_a_new_run_may_change_classes(verb, resume, published, tmp_path):
    stock = runner(Toy({}, classes=3), tmp_path, load_from=published[1], resume=resume)
    with pytest.raises(UserError, match=r"w\.pth does not fit"):
        getattr(stock, verb)()


def test_classes_in_another_order_are_not_scored(tmp_path):
    contents = {"state_dict": Toy({}).state_dict(), "meta": {"CLASSES": ("dog", "cat")}}
    torch.save(contents, tmp_path / "w.pth")
    with pytest.raises(UserError, match="dog, cat, and the data numbers them cat, dog"):
        runner(Toy({}), tmp_path, load_from=str(tmp_path / "w.pth")).test()


def test_every_form_of_init_cfg(published):
    source, path = published
    pretrained = dict(type="Pretrained", checkpoint=path)
    models = [
        Toy(dict(pretrained=path)),
        Toy(dict(init_cfg=pretrained)),
        Toy(dict(init_cfg=pretrained | dict(prefix="backbone."))),
        Toy({}, classes=5, init_cfg=pretrained),
    ]
    for model in models:
        model.init_weights()
        assert_same(model.backbone, source.backbone)
    with pytest.raises(UserError, match="nothing under"):
        Toy(dict(init_cfg=pretrained | dict(prefix="teacher"))).init_weights()


def build(config):
    init_default_scope(config.default_scope)
    return randomised(MODELS.build(config.model))


@pytest.mark.parametrize(
    ("name", "api", "inferencer"),
    [
        ("cascade-mask-rcnn_swin-t", init_detector, DetInferencer),
        ("upernet_swin-t", init_model, MMSegInferencer),
    ],
)
def test_apis_convert_the_authors_models(name, api, inferencer, tiny_config, tmp_path):
    config, path = tiny_config(name), str(tmp_path / "w.pth")
    source = build(config)
    meta = {"CLASSES": ("a", "b", "c"), "PALETTE": np.eye(3, dtype=int), "config": "import os"}
    torch.save({"state_dict": authors_layout(source.state_dict()), "meta": meta}, path)
    for model in (api(config, path, device="cpu"), inferencer(config, path, device="cpu").model):
        assert_same(model, source)
        assert model.dataset_meta["classes"] == ("a", "b", "c")
    torch.save(source.backbone.state_dict(), path)
    for load in (api, inferencer):
        with pytest.raises(UserError, match="no trained heads"):
            load(config, path, device="cpu")


def test_an_inferencer_reads_stored_text_as_data(tiny_config, tmp_path):
    config, path = tiny_config("mask-rcnn_swin-t"), str(tmp_path / "w.pth")
    source, text = build(config), Config(config.to_dict(), format_python_code=False).pretty_text
    code = f"{text}\nopen({str(tmp_path / 'ran')!r}, 'w')"
    contents = {"state_dict": source.state_dict(), "message_hub": {"runtime_info": {"cfg": code}}}
    torch.save(contents | {"meta": {"cfg": text, "CLASSES": ("a", "b", "c")}}, path)
    assert_same(DetInferencer(weights=path, device="cpu").model, source)
    for meta in ({"cfg": code}, {}):
        torch.save(contents | {"meta": meta}, path)
        with pytest.raises(UserError, match="config"):
            DetInferencer(weights=path, device="cpu")
    assert not (tmp_path / "ran").exists()
