import csv
import io
import json

import av
import numpy as np
import pytest
from PIL import Image

import swin_mm
from swin_mm.data.video import read_frames
from swin_mm.errors import UserError

SEGMENTOR, DETECTOR = "upernet_swin-t", "mask-rcnn_swin-t"


@pytest.fixture
def film(photo, tmp_path):
    def write(name, count, codec="libx264", rotation=0, **options):
        (path := tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        with av.open(path, "w", options=options) as video:
            stream = video.add_stream(codec, rate=10, width=80, height=60)
            stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
            if rotation:
                stream.set_display_rotation(rotation)
            for seed in range(count):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(photo(seed, 60, 80), "rgb24")))
            video.mux(stream.encode())
        return path

    return write


@pytest.mark.parametrize("name", [SEGMENTOR, DETECTOR])
def test_each_frame_gets_its_rows_and_its_picture(checkpoint, film, photo, tmp_path, name):
    path, out = film("clip.mp4", 4), tmp_path / "in/out"
    Image.fromarray(photo(0)).save(tmp_path / "in/still.png")
    for _ in range(2):  # the second time, its own video lies among the inputs
        assert swin_mm.predict(checkpoint(name), path.parent, out, min_score=0, labels="coco") == []
    with av.open(path) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    expected = swin_mm.Predictor(checkpoint(name))(frames)
    with (out / "counts.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["frame"] for row in rows[::3]] == ["0", "1", "2", "3", ""]
    totals = np.reshape([int(row["area"]) for row in rows[:12]], (4, 3)).sum(axis=1)
    assert totals.tolist() == [result.areas.sum() for result in expected]
    assert [time for _, time in read_frames(out / "clip.overlay.mp4")] == pytest.approx(
        [0, 0.1, 0.2, 0.3]
    )
    assert len(list((out / "labels/images/default").iterdir())) == 5
    if name == SEGMENTOR:
        assert np.array_equal(Image.open(out / "masks/clip/000002.png"), expected[2].ids)
    else:
        entries = json.loads((out / "predictions.json").read_text())
        assert [e["score"] for e in entries if e.get("frame") == 3] == expected[3].scores.tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {"codec": "mjpeg"})],
)
def test_a_cut_video_keeps_its_frames_and_says_where_it_stops(
    checkpoint, film, tmp_path, name, options
):
    path = film(name, 20, **options)
    assert len(list(read_frames(path))) == 20
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    (failure,) = swin_mm.predict(checkpoint(SEGMENTOR), path, tmp_path / "out")
    kept = len(list(read_frames(tmp_path / "out/a.overlay.mp4")))
    assert 5 < kept < 20 and f"stops at frame {kept}," in failure


def test_a_phones_video_is_turned_upright(film, photo):
    ((frame, _),) = read_frames(film("a.mov", 1, rotation=-90))  # clockwise
    assert np.abs(frame - np.rot90(photo(0, 60, 80), -1).astype(int)).mean() < 15


def test_a_playlist_is_not_followed(film, tmp_path):
    (path := tmp_path / "in/list.mp4").parent.mkdir()
    path.write_text(f"ffconcat version 1.0\nfile {film('a.mp4', 2).name}\n")
    with pytest.raises(UserError, match="cannot be read as a video"):
        next(read_frames(path))


def test_bytes_and_file_objects_are_images_and_a_result_shows_itself(checkpoint, photo):
    Image.fromarray(photo(0)).save(file := io.BytesIO(), "PNG")
    predictor = swin_mm.Predictor(checkpoint(SEGMENTOR))
    expected = predictor(photo(0))
    for source in (file.getvalue(), io.BytesIO(file.getvalue())):
        assert np.array_equal(predictor(source).labels, expected.labels)
    assert Image.open(io.BytesIO(expected._repr_jpeg_())).size == expected.draw().size
    with pytest.raises(UserError, match="not a readable image"):
        predictor(b"photo.png")
