import json
import shutil
from html.parser import HTMLParser

import pytest

import swin_mm

MARKUP = '<b onclick="x">$a_{&</b>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.texts, self.tags, self.sources = [], set(), []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []


@pytest.mark.parametrize("name", ["mask-rcnn_swin-t", "upernet_swin-t"])
def test_a_runs_report_is_self_contained_and_keeps_names_as_text(
    name, tiny_config, shapes, tmp_path
):
    data = shutil.copytree(shapes, tmp_path / "data")
    for path in data.glob("*/annotations.json"):
        labels = json.loads(path.read_text())
        labels["categories"][0]["name"] = MARKUP
        path.write_text(json.dumps(labels))
    run = swin_mm.train(tiny_config(name), data, epochs=1, size=64, work_dir=tmp_path / "run")

    page = Page(run.work_dir / "report.html")
    assert MARKUP in page.texts
    assert "b" not in page.tags
    assert len(page.sources) >= 6  # two charts, and two images twice
    assert all(source.startswith("data:image/") for source in page.sources)
    shown = dict(zip(page.texts, page.texts[1:], strict=False))
    if "mIoU" in run.metrics:
        assert float(shown["aAcc"]) == run.metrics["aAcc"]
    else:
        assert shown["coco/segm_mAP_l"] == "n/a"  # no shape is that large
        assert float(shown["coco/bbox_mAP"]) == run.metrics["coco/bbox_mAP"]
