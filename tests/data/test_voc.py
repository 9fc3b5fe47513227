import contextlib
import random
import re

import pytest

from swin_mm.data import check_dataset, read_dataset
from swin_mm.errors import UserError

BOX = "<bndbox><xmin>8</xmin><ymin>10</ymin><xmax>40</xmax><ymax>20</ymax></bndbox>"


def page(*objects, head=""):
    size = "<size><width>64</width><height>48</height></size>"
    inner = "".join(f"<object><name>{name}</name>{rest}</object>" for name, rest in objects)
    return f"<annotation>{head}<filename>stale.jpg</filename>{size}{inner}</annotation>"


def write(files, text):
    for name in ("a", "b.2", "c"):
        files.image(f"JPEGImages/{name}.jpg")
        files.text(f"Annotations/{name}.xml", text)
    files.text("ImageSets/Main/train.txt", "a\nc\n")
    files.text("ImageSets/Main/val.txt", "b.2\n")
    files.text("ImageSets/Segmentation/val.txt", "c\n")


def only(files):
    description = read_dataset(files.root)
    (sample,) = description.splits["val"]
    assert sample.path.name == "b.2.jpg"
    return [(description.classes[one.label], one.box, one.crowd) for one in sample.instances]


def test_difficult_objects_are_ignored_and_parts_are_no_objects(files):
    part = f"<part><name>hand</name>{BOX.replace('>8<', '>9<')}</part>"
    write(files, page(("person", part + BOX), ("Käse &amp; co", f"<difficult>1</difficult>{BOX}")))
    assert only(files) == [("person", (8, 10, 40, 20), False), ("Käse & co", (8, 10, 40, 20), True)]


TURNED = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
SPUN = "<robndbox><cx>24</cx><cy>20</cy><w>32</w><h>10</h><angle>1.5707963</angle></robndbox>"


@pytest.mark.parametrize(
    ("head", "rest", "box"),
    [
        ("<source><database>The VOC2007 Database</database></source>", BOX, (7, 9, 40, 20)),
        ("", BOX.replace(">8<", ">\r\n 8.5 <"), (8.5, 10, 40, 20)),
        ("", BOX.replace("20", "30") + TURNED, (14, 4, 34, 36)),
        ("", SPUN, (19, 4, 29, 36)),
    ],
)
def test_a_box_means_what_its_tool_meant(files, head, rest, box):
    write(files, page(("a", rest), head=head))
    assert only(files)[0][1] == pytest.approx(box, abs=1e-4)


def test_entities_are_refused(files):
    write(
        files, '<!DOCTYPE annotation [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]>' + page(("&b;", BOX))
    )
    with pytest.raises(UserError, match="declares XML entities"):
        read_dataset(files.root)


def test_a_damaged_file_is_named_or_read_and_never_crashes(files):
    write(files, text := page(("a", BOX + TURNED), ("b", SPUN)))
    choose, words = random.Random(0), re.split("([<>])", text)
    for _ in range(150):
        changed = words.copy()
        for _ in range(2):
            changed[choose.randrange(len(words))] = choose.choice(
                [*words, "nan", "1e999", "-3", ""]
            )
        files.text("Annotations/a.xml", "".join(changed))
        with contextlib.suppress(UserError):
            found = read_dataset(files.root, max_lost=1)
            assert len(list(found.samples)) == 3 or re.search(r"a\.(xml|jpg)", str(found.problems))


def test_bccd_as_published(shared):
    description = check_dataset(shared / "data/bccd")
    assert [len(own) for own in description.splits.values()] == [205, 87, 72]
    texts = "".join(path.read_text() for path in (shared / "data/bccd").glob("Annotations/*"))
    for label, name in enumerate(description.classes):
        found = sum(description.counts(split)[label] for split in description.splits)
        assert 0 <= texts.count(f"<name>{name}<") - found <= 2  # two boxes have no area
