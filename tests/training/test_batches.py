import random
from functools import partial
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_mm.engine.batches import StepLoader, micro_batch_size
from swin_mm.engine.runner import Runner
from swin_mm.engine.stopping import StopRequest
from swin_mm.errors import UserError


class Draws:
    """A dataset whose items are their index and a draw from each random generator."""

    loads = 0
    metainfo = dict(classes=("rare", "common"))

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        Draws.loads += 1
        return dict(
            index=index, draw=str((random.random(), np.random.rand(), torch.rand(1).item()))
        )

    def get_cat_ids(self, index):
        return [min(index, 1)]

    def get_data_info(self, index):
        return dict(width=1 + index % 2 * 2, height=2)


def loader(size, step=None, batch=2, by_epoch=True, rank=0, processes=1, **config):
    runner = SimpleNamespace(
        rank=rank,
        world_size=processes,
        seed=3,
        start_method="fork",
        stop_request=StopRequest(),
        cfg=dict(effective_batch_size=step),
        build_dataloader=partial(
            Runner.build_dataloader, SimpleNamespace(device=torch.device("cpu"))
        ),
    )
    sampler = dict(type="DefaultSampler" if by_epoch else "InfiniteSampler", shuffle=True)
    config = dict(dataset=Draws(size), batch_size=batch, sampler=sampler) | config
    return StepLoader(runner, config, by_epoch)


def images(step):
    return [index for batch in step if batch.weight for index in batch.indices]


@given(st.integers(1, 40), st.integers(1, 16), st.integers(1, 5), st.integers(1, 9), st.booleans())
def test_any_device_count_sees_the_same_images_in_each_step(size, step, batch, processes, by_epoch):
    processes = min(processes, step)
    alone = loader(size, step, batch, by_epoch).plan(0, 9)
    ranks = [loader(size, step, batch, by_epoch, r, processes).plan(0, 9) for r in range(processes)]
    for expected, *shares in zip(alone, *ranks, strict=True):
        batches = sorted(chain(*shares), key=lambda batch: batch.position)
        assert images(batches) == images(expected)
        assert sum(batch.weight for batch in batches) == pytest.approx(1)
        assert len({len(share) for share in shares}) == 1
        assert max(len(part.indices) for part in batches) <= batch


@given(st.integers(1, 40), st.integers(1, 16), st.integers(0, 11), st.booleans())
def test_a_later_start_gives_the_same_later_steps(size, step, start, by_epoch):
    steps = loader(size, step, by_epoch=by_epoch)
    assert list(steps.plan(start, 12)) == list(steps.plan(0, 12))[start:]


def test_an_epoch_shows_each_image_once_in_a_new_order():
    steps = loader(21, step=8)
    first, second = ([*chain(*map(images, steps.plan(at, at + 3)))] for at in (0, 3))
    assert len(steps) == 3
    assert sorted(first) == sorted(second) == list(range(21))
    assert first != second


def test_iterations_are_always_full_and_run_through_the_data():
    steps = [images(step) for step in loader(5, step=4, by_epoch=False).plan(0, 5)]
    assert {len(step) for step in steps} == {4}
    assert sorted(chain(*steps)) == sorted(4 * list(range(5)))


def test_batches_keep_their_aspect_ratio_groups():
    grouped = dict(type="mmdet.AspectRatioBatchSampler")
    for step in loader(24, step=8, batch_sampler=grouped).plan(0, 6):
        assert all(len({index % 2 for index in batch.indices}) == 1 for batch in step)


def test_a_class_aware_sampler_still_balances_the_classes():
    steps = loader(20, step=4, sampler=dict(type="mmdet.ClassAwareSampler")).plan(0, 5)
    assert [*chain(*map(images, steps))].count(0) == 10


def test_resuming_at_iteration_1000_loads_only_its_two_images():
    steps, Draws.loads = loader(5, by_epoch=False), 0
    assert len(list(steps.load(1000, 1001))) == 1
    assert Draws.loads == 2


def test_augmentation_is_new_for_each_image_and_the_same_with_workers():
    def draws(steps):
        return [draw for step in steps for batch in step for draw in batch.data["draw"]]

    direct = draws(loader(3, by_epoch=False).load(0, 5))
    assert len(set(direct)) == 10
    assert draws(loader(3, by_epoch=False, num_workers=2).load(1, 5)) == direct[2:]


@pytest.mark.parametrize(
    ("batch", "processes", "expected"), [(2, 1, 2), (2, 8, 2), (2, 16, 1), (3, 1, 2), (32, 2, 8)]
)
def test_micro_batches_of_a_step_of_16(batch, processes, expected):
    assert micro_batch_size(16, batch, processes) == expected


def test_impossible_batches_are_refused():
    with pytest.raises(UserError, match="cannot keep 32 processes busy"):
        loader(40, step=16, processes=32)
    with pytest.raises(UserError, match="at least 1, not 0"):
        loader(40, batch=0)
