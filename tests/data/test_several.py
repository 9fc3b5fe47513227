import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import swin_mm
from swin_mm.data import read_dataset
from swin_mm.errors import UserError


@pytest.fixture
def two(files_in, tmp_path):
    return files_in(tmp_path / "a"), files_in(tmp_path / "b")


def test_objects_in_two_formats_are_merged_by_name(two):
    a, b = two
    a.coco([a.annotation(1), a.annotation(2, (0, 0, 9, 9))], {1: "cat", 2: "dog"})
    for split in ("train", "val"):
        b.image(f"images/{split}/b{split}.png")
        b.text(f"labels/{split}/b{split}.txt", "0 0 0 .5 0 .5 .5\n1 0 0 1 0 1 1")
    b.text("classes.txt", "dog\nfox")
    found = swin_mm.check([a.root, b.root])
    assert found["splits"]["val"] == {"images": 2, "counts": {"cat": 1, "dog": 2, "fox": 1}}
    assert "a has no fox, so its images teach that as background" in str(found)
    assert "b has no cat" in str(found) and "COCO JSON + YOLO" in str(found)
    assert len(set(read_dataset([a.root, b.root]).class_ids)) == 3


def test_masks_and_objects_are_merged_for_a_segmentor(two, semantic_scores):
    a, b = two
    a.coco(names={1: "car"})
    b.masks([0, 1, 2, 255], count=1)
    b.text("classes.txt", "car\nroad\nbackground")
    data = read_dataset([a.root, b.root], "semantic")
    painted, stored = map(data.label_map, data.splits["val"])
    assert data.classes == ["background", "car", "road"]
    assert (stored[0, ::16].tolist(), painted.sum()) == ([1, 2, 0, 255], 24 * 16)
    assert semantic_scores([a.root, b.root])["mIoU"] == 100


def test_near_copies_in_two_folders_stay_on_one_side(two):
    for n in range(20):
        coarse = np.random.default_rng(n).integers(0, 200, (15, 20, 3), np.uint8)
        image = Image.fromarray(coarse).resize((160, 120), Image.Resampling.BICUBIC)
        for files, own in zip(two, (image, ImageOps.mirror(image)), strict=True):
            if n < 10 or files is two[0]:
                own.save(files.path(f"{files.root.name}{n}.png"))
                files.text(f"{files.root.name}{n}.txt", "0 .5 .5 .2 .2")
    splits = read_dataset([files.root for files in two]).splits
    train, val = ({sample.path.stem[1:] for sample in splits[name]} for name in ("train", "val"))
    assert val and not train & val


def test_a_folder_inside_another_is_refused(two):
    two[0].coco()
    shutil.copytree(two[0].root / "train", two[0].root / "more")
    with pytest.raises(UserError, match="lies inside"):
        read_dataset([two[0].root, two[0].root / "more"])
