"""The split that we make keeps near-copies together, and a record keeps it as it was."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from swin_mm.data import SplitRecord, read_dataset
from swin_mm.data.reading import record_by_name


def scene(seed, size=(160, 120)):
    coarse = np.random.default_rng(seed).integers(0, 200, (size[1] // 8, size[0] // 8, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def save(files, name, image):
    image.save(files.path(f"images/{name}"))
    files.text(f"labels/{name.rpartition('.')[0]}.txt", "0 .5 .5 .2 .2")


def halves(root, **keywords):
    splits = read_dataset(root, **keywords).splits
    return [{sample.path.stem for sample in splits.get(name, ())} for name in ("train", "val")]


def record_of(root):
    splits = read_dataset(root).splits
    record = SplitRecord.of({name: [s.path for s in own] for name, own in splits.items()})
    return SplitRecord.parse(record.to_text())


COPIES = [
    lambda image: image,
    ImageOps.mirror,
    lambda image: image.transpose(Image.Transpose.ROTATE_90),
    lambda image: image.resize((70, 70)),
    lambda image: ImageEnhance.Brightness(image).enhance(1.4),
]


def test_copies_stay_on_one_side_whatever_their_names(files):
    names = np.random.default_rng(0).permutation(100).reshape(20, 5)
    for seed, own in enumerate(names):
        for name, change in zip(own, COPIES, strict=True):
            save(files, f"{name}.{'jpg' if name % 2 else 'png'}", change(scene(seed)))
    _, val = halves(files.root)
    assert sorted(sum(str(name) in val for name in own) for own in names) == [0] * 16 + [5] * 4


def test_the_frames_of_a_video_stay_on_one_side(files):
    for video in range(5):
        wide = scene(video, (400, 120))
        for frame in range(12):
            save(files, f"{video}_{frame}.jpg", wide.crop((7 * frame, 0, 7 * frame + 160, 120)))
    _, val = halves(files.root)
    assert len(val) == 12 and len({name[0] for name in val}) == 1


def test_a_shared_border_does_not_make_copies(files):
    for seed in range(40):
        save(files, f"{seed}.bmp", ImageOps.expand(scene(seed), 20))
    assert list(map(len, halves(files.root))) == [32, 8]
    assert "contiguous" not in " ".join(read_dataset(files.root).problems)


def test_a_fixed_camera_is_split_into_runs(files):
    for frame in range(50):
        image = scene(0)
        image.paste("white", (2 * frame, 50, 2 * frame + 10, 60))
        save(files, f"frame{frame}.png", image)
    numbers = sorted(int(name[5:]) for name in halves(files.root)[1])
    assert numbers == list(range(numbers[0], numbers[0] + 10))
    assert "50 of the 50 images are near-copies" in " ".join(read_dataset(files.root).problems)


@pytest.fixture
def recorded(files):
    for seed in range(10):
        save(files, f"{seed}.png", scene(seed))
    return record_of(files.root), *halves(files.root)


def test_a_record_follows_renamed_moved_and_edited_files(files, recorded, tmp_path):
    record, train, val = recorded
    for name in (min(train), min(val)):
        save(files, f"{name}.png", ImageOps.autocontrast(scene(int(name))))
    assert halves(files.root, record=record) == [train, val]

    moved = type(files)(tmp_path / "moved")
    for seed in range(10):
        save(moved, f"{9 - seed}.png", scene(seed))
    assert halves(moved.root, record=record)[1] == {str(9 - int(name)) for name in val}


def test_of_other_data_all_that_was_not_trained_on_is_scored(files, recorded, tmp_path):
    record, train, _ = recorded
    other = type(files)(tmp_path / "other")
    for seed in range(5):
        save(other, f"{seed}.png", scene(100 + seed))
    assert halves(other.root, record=record) == [set(), set("01234")]
    shutil.copy(files.root / f"images/{min(train)}.png", other.root / "images/0.png")
    assert halves(other.root, record=record) == [{"0"}, set("1234")]


def test_a_run_without_a_record_had_its_split_from_the_names(files):
    for seed in range(10):
        for name in (f"p{seed}.png", f"p{seed}_flip.png"):
            save(files, name, ImageOps.mirror(scene(seed)) if "flip" in name else scene(seed))
    save(files, "new.avif", scene(10))
    _, val = halves(files.root, record=record_by_name(files.root, "box"))
    assert val == {"p0", "p6_flip", "p7", "p9"}  # as release 0.1.0 held them out
