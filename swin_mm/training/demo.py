"""The whole job on generated data: fine-tune, score, and draw predictions on unseen images."""

from itertools import count
from pathlib import Path
from typing import Any

from swin_mm.data.shapes import write_shapes
from swin_mm.errors import UserError
from swin_mm.inference import predict
from swin_mm.inference.loading import ModelName
from swin_mm.training.api import Run, train

IMAGES = {"train": 100, "val": 16, "test": 6}


def demo(
    model: ModelName = "mask-rcnn_swin-t",
    *,
    work_dir: str | Path | None = None,
    device: str | None = None,
    **settings: Any,
) -> Run:
    """Run the demo in `work_dir`, by default a new one. `settings` are `make_config`'s."""
    unused = (Path("work_dirs", f"demo{n if n > 1 else ''}") for n in count(1))
    folder = Path(work_dir or next(path for path in unused if not path.exists()))
    data = folder / "shapes"
    if data.exists() and not (data / "test/test_001.png").is_file():
        raise UserError(f"the demo would write into {data}; choose another --work-dir")
    write_shapes(data, IMAGES)
    settings = dict(epochs=3, size=192, seed=0) | settings
    run = train(model, data, work_dir=folder, device=device, **settings)
    predict(run.checkpoint, [data / "test"], folder / "predictions", device=device)
    print(f"Pictures of unseen images: {folder / 'predictions'}\nReport: {folder / 'report.html'}")
    return run
