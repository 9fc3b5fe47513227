import gc
import os

import pytest
from torch.utils.data import DataLoader

from swin_mm.engine.stopping import StopRequest
from swin_mm.engine.workers import Workers

FREED_BY = []


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        FREED_BY.append(os.getpid())


class Collecting:
    def __getitem__(self, index):
        gc.collect()
        return len(FREED_BY)


@pytest.fixture
def garbage():
    gc.disable()
    Garbage()
    yield
    gc.enable()


def test_a_forked_worker_leaves_our_garbage_to_us(garbage):
    like = DataLoader([0], num_workers=1)
    workers = Workers(Collecting(), like, "fork", StopRequest(), sampler=[0])
    seen = [int(batch) for batch in workers]
    workers.close()
    gc.collect()
    assert (seen, FREED_BY) == ([0], [os.getpid()])
