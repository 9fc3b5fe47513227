"""Reading and writing video, a frame at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swin_mm.errors import UserError
from swin_mm.files import atomic_write

VIDEO_SUFFIXES = ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv"
# A playlist in a video's clothing would open the files and addresses that it names.
_CONTAINERS = {"format_whitelist": "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf"}
_TICK, _USUAL_RATE = Fraction(1, 90_000), 25
_MAX_SIDE = 4096  # players refuse more


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import av

    with (
        path.open("rb") as file,
        av.open(file, "r", container_options=_CONTAINERS) as video,
    ):
        yield video


def comment_of(path: Path) -> str | None:
    import av

    with suppress(OSError, av.FFmpegError), _open(path) as video:
        return video.metadata.get("comment")
    return None


def read_frames(path: Path) -> Iterator[tuple[np.ndarray, float]]:
    """Each frame as upright RGB, and its time in seconds. Damage ends them with a `UserError`."""
    import av

    count, time, start = 0, 0.0, None
    try:
        with _open(path) as video:
            if not (stream := video.streams.best("video")):
                raise ValueError("it holds no picture")
            stream.cctx.options = {"err_detect": "explode"}  # or damage is painted over
            period = 1 / float(stream.average_rate or _USUAL_RATE)
            end = 0.0
            for frame in video.decode(stream):
                if frame.is_corrupt:
                    raise ValueError("a frame is damaged")
                start = frame.time or 0.0 if start is None else start
                later = (frame.time or 0.0) - start
                time = later if later > time or not count else time + period
                end = time + float(frame.duration * frame.time_base if frame.duration else period)
                yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)), time
                count += 1
            if not count or end < _promised_seconds(video, stream) - (start or 0) - 1.5 * period:
                raise ValueError("it is cut short")
    except (OSError, ValueError, av.FFmpegError) as error:
        cause = getattr(error, "strerror", None) or error
        if not count:
            raise UserError(f"{path} cannot be read as a video ({cause}).") from None
        raise UserError(
            f"{path} stops at frame {count}, {time:.2f} s in ({cause}). Those before are kept."
        ) from None


def _promised_seconds(video: Any, stream: Any) -> float:
    """The length that the header gives the picture, which the sound may outlast."""
    if video.format.name == "avi":  # its duration is guessed from the file's size
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "0:0:0").split(":"))
    return 3600 * hours + 60 * minutes + seconds


class VideoWriter(ExitStack):
    """An H.264 file of the first picture's size, which appears when it is closed."""

    def __init__(self, path: Path, comment: str, size: tuple[int, int]) -> None:
        import av

        super().__init__()
        file = self.enter_context(atomic_write(path))
        self._video = self.enter_context(av.open(file, "w", format="mp4"))
        self._video.metadata["comment"], self._size = comment, size
        settings = {"preset": "veryfast", "crf": "20"}
        self._stream: Any = self._video.add_stream("libx264", options=settings, time_base=_TICK)
        zoom = min(1, _MAX_SIDE / max(size))
        codec = self._stream.cctx
        codec.width, codec.height = (2 * -int(-side * zoom // 2) for side in size)
        codec.pix_fmt, codec.time_base = "yuv420p", _TICK
        self.callback(lambda: self._video.mux(self._stream.encode()))

    def add(self, picture: Image.Image, time: float) -> None:
        import av

        page = Image.new("RGB", self._size, "white")
        page.paste(picture)
        frame = av.VideoFrame.from_ndarray(np.asarray(page), "rgb24")
        frame.pts, frame.time_base = round(time / _TICK), _TICK
        self._video.mux(self._stream.encode(frame))
