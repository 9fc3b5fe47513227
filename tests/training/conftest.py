import gc
import json
import multiprocessing
import os
import runpy
import socket
import sys
from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from PIL import Image

from swin_mm.engine.launch import training_runner

CLASSES = ("red", "green", "blue")
TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture(scope="session")
def one_thread():
    """OpenMP's threads do not survive a fork, and their number changes the rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def boxes_data(tmp_path_factory):
    """Five images of coloured boxes, as COCO JSON and as label maps.

    In `half-empty.json` the images at odd positions have no objects.
    """
    root, random = tmp_path_factory.mktemp("boxes"), np.random.default_rng(0)
    (root / "images").mkdir()
    (root / "masks").mkdir()
    images, annotations = [], []
    for index in range(5):
        width, height = (64, 48) if index % 3 else (48, 64)
        pixels = random.integers(0, 80, (height, width, 3), dtype=np.uint8)
        labels = np.zeros((height, width), np.uint8)
        x, y, w, h = (int(v) for v in (*random.integers(2, 12, 2), *random.integers(24, 34, 2)))
        pixels[y : y + h, x : x + w, index % 3] = 255
        labels[y : y + h, x : x + w] = 1 + index % 2
        Image.fromarray(pixels).save(root / f"images/{index}.png")
        Image.fromarray(labels).save(root / f"masks/{index}.png")
        images.append(dict(id=index + 1, file_name=f"{index}.png", width=width, height=height))
        outline = [x, y, x + w, y, x + w, y + h, x, y + h]
        annotation = dict(bbox=[x, y, w, h], area=w * h, iscrowd=0, segmentation=[outline])
        annotations.append(
            annotation | dict(id=index + 1, image_id=index + 1, category_id=index % 3 + 1)
        )
    categories = [dict(id=label + 1, name=name) for label, name in enumerate(CLASSES)]
    for name, kept in [("all", annotations), ("half-empty", annotations[::2])]:
        coco = dict(images=images, annotations=kept, categories=categories)
        (root / f"{name}.json").write_text(json.dumps(coco))
    return root


@pytest.fixture(scope="session")
def run_config(tiny_config, boxes_data, one_thread):
    """A published config, shrunk, on `boxes_data` with random augmentation and two images a step.

    Detectors run two epochs of three steps, and segmentors six iterations.
    """
    common = dict(data_root=str(boxes_data), serialize_data=False, metainfo=dict(classes=CLASSES))
    resize = dict(type="Resize", scale=(96, 72), keep_ratio=True)
    augment = [
        dict(type="RandomResize", scale=[(48, 48), (64, 64)], keep_ratio=True),
        dict(type="RandomFlip", prob=0.5),
    ]

    @cache
    def base(name):
        config = tiny_config(name, wide=True)
        if "swin" in name:
            config.model.backbone.depths = [2, 1, 1, 1]
        if name.startswith("upernet"):
            prefix = dict(img_path="images", seg_map_path="masks")
            dataset = dict(common, type="BaseSegDataset", img_suffix=".png", data_prefix=prefix)
            labels, pack = dict(type="LoadAnnotations"), dict(type="PackSegInputs")
            config.train_cfg.update(max_iters=6, val_interval=3)
            config.default_hooks.checkpoint.interval = 3
            config.param_scheduler[0].update(end=2, start_factor=0.1)
            config.param_scheduler[1].update(begin=2, end=8)
            config.tta_pipeline[1].transforms[0] = [resize, resize | dict(scale=(64, 48))]
        else:
            dataset = dict(
                common, type="CocoDataset", ann_file="all.json", data_prefix=dict(img="images")
            )
            labels = dict(type="LoadAnnotations", with_mask="mask" in name)
            pack = dict(type="PackDetInputs")
            config.train_cfg.max_epochs = 2
            config.param_scheduler[0].update(end=4, start_factor=0.1)
            config.param_scheduler[1].milestones = [1]
            config.model.test_cfg.rcnn.update(max_per_img=20, score_thr=0.0)
            for evaluator in (config.val_evaluator, config.test_evaluator):
                evaluator.ann_file = str(boxes_data / "all.json")
        load = dict(type="LoadImageFromFile")
        config.train_dataloader.dataset = dict(dataset, pipeline=[load, labels, *augment, pack])
        for loader in (config.val_dataloader, config.test_dataloader):
            loader.dataset = dict(dataset, test_mode=True, pipeline=[load, resize, labels, pack])
        for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
            loader.num_workers = 0
        config.optim_wrapper.optimizer.lr = 1e-3
        config.merge_from_dict(dict(effective_batch_size=2, report=False, randomness=dict(seed=7)))
        return config

    def make(name="upernet_swin-t", options=None):
        config = deepcopy(base(name))
        config.merge_from_dict(options or {})
        return config

    return make


class Results:
    """What a run left in `folder`, in a form that compares bit for bit."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def json(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def checkpoint(self, name="last"):
        return torch.load(self.folder / f"{name}.pth", weights_only=True)

    def assert_same_as(self, other):
        for name in ("last", "best"):
            ours, theirs = self.checkpoint(name), other.checkpoint(name)
            assert ours["meta"]["iter"] == theirs["meta"]["iter"]
            torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
        for name in ("metrics", "history"):
            assert self.json(name) == other.json(name)


@pytest.fixture(scope="session")
def results():
    return Results


@pytest.fixture(scope="session")
def finished_run(run_config, tmp_path_factory):
    """The results of a model's uninterrupted run. Tests share them, and must not change them."""

    @cache
    def run(name="upernet_swin-t"):
        folder = tmp_path_factory.mktemp("finished")
        training_runner(run_config(name), work_dir=folder).train()
        return Results(folder)

    return run


@pytest.fixture(scope="session")
def run_tool():
    """Run a script as the command line would, without importing torch again.

    "mmdet" and "mmseg" stand for those packages' own train.py.
    """

    def run(script, *arguments):
        if script in ("mmdet", "mmseg"):
            script = Path(find_spec(script).origin).parent / ".mim/tools/train.py"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", [str(script), *map(str, arguments)])
            patch.setattr("swin_mm.engine.heap.is_allowed", False)  # and so again afterwards
            patch.setenv("LOCAL_RANK", os.getenv("LOCAL_RANK", "0"))  # the stock tools set it
            runpy.run_path(str(TOOLS / script), run_name="__main__")

    return run


@pytest.fixture(scope="session")
def fork(one_thread):
    """Start `function` in a copy of this process, which leads a process group as a job does.

    The copy cannot use `swin_mm.CocoMetric`, whose threads may have been started here.
    """

    def start(function, *arguments):
        def main():
            os.setpgrp()
            function(*arguments)

        process = multiprocessing.get_context("fork").Process(target=main)
        gc.collect()  # in the copy, freeing a video codec would wait for threads that it lacks
        process.start()
        return process

    return start


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return str(probe.getsockname()[1])

    return find


@pytest.fixture(scope="session")
def in_two_processes(fork, free_port):
    """Run `function` in two processes that can meet on loopback, and give their exit codes."""

    def run(function, variables=("RANK", "WORLD_SIZE")):
        port = free_port()

        def main(rank):
            os.environ.update(zip(variables, (str(rank), "2"), strict=True))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
            function()

        processes = [fork(main, rank) for rank in range(2)]
        for process in processes:
            process.join(200)
            process.kill()
        return [process.exitcode for process in processes]

    return run


class Tripwire(Hook):
    """Calls `action(runner)` at one of the hook points, when the run is at `iteration`."""

    def __init__(self, point, iteration, action):
        setattr(
            self, point, lambda runner, **_: action(runner) if runner.iter == iteration else None
        )


@pytest.fixture(scope="session")
def tripwire():
    def arm(runner, point, iteration, action):
        runner.register_hook(Tripwire(point, iteration, action))
        return runner

    return arm
