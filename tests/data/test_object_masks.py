import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from swin_mm.data import read_dataset
from swin_mm.errors import UserError


def numbered(count):
    mask = np.zeros((48, 64), np.uint16)
    for n in range(count):
        mask[n // 8 * 8 :, n % 8 * 8 :][: 2 + n % 5, :6] = n + 1
    return mask


def write(files, masks):
    for n, mask in enumerate(masks):
        files.image(f"images/train/{n}.png")
        Image.fromarray(mask).save(files.path(f"masks/train/{n}.png"))


def masks_of(sample):
    return [coco_mask.decode(one.mask).tolist() for one in sample.instances]


def samples(files, **options):
    splits = read_dataset(files.root, **options).splits.values()
    return sorted((one for own in splits for one in own), key=lambda one: one.path)


def test_a_number_for_each_object(files):
    write(files, masks := [numbered(count) for count in (3, 9, 30)])
    for sample, mask in zip(samples(files), masks, strict=True):
        assert masks_of(sample) == [(mask == n + 1).tolist() for n in range(mask.max())]
    assert len(read_dataset(files.root, mask_values="classes").classes) == 31
    assert read_dataset(files.root, "semantic").classes == ["background", "object"]


def test_weak_evidence_is_a_question(files):
    write(files, [numbered(count) for count in (5, 6, 7)])
    with pytest.raises(UserError, match="--mask-values objects"):
        read_dataset(files.root)
    assert [len(one.instances) for one in samples(files, mask_values="objects")] == [5, 6, 7]
    files.text("classes.txt", "\n".join("abcdefgh"))
    assert read_dataset(files.root).task == "semantic"


def test_a_file_for_each_object(files):
    for name in ("a7", "b8", "c9"):
        files.image(f"{name}/images/{name}.png")
        for n in range(3):
            Image.fromarray(numbered(3) == n + 1).save(files.path(f"{name}/masks/{name}f{n}.png"))
    expected = [(numbered(3) == n + 1).tolist() for n in range(3)]
    assert list(map(masks_of, samples(files))) == [expected] * 3


@pytest.mark.parametrize(("name", "count"), [("nuclei", 3244 + 1362), ("exports/dsb2018", 32)])
def test_published_nuclei_need_no_flag(shared, name, count):
    data = read_dataset(shared / "data" / name, "instance")
    assert (data.task, sum(data.counts(split)[0] for split in data.splits)) == ("instance", count)
