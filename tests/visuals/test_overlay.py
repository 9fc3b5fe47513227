import numpy as np
import pytest

from swin_mm.visuals import overlay
from swin_mm.visuals.overlay import class_colours, draw_instances, draw_label_map

GREY = np.full((480, 640, 3), 100, np.uint8)
PALETTE = [(200, 0, 0), (0, 200, 0), (0, 0, 200)]


def test_colours_are_distinct_and_do_not_depend_on_the_class_count():
    colours = class_colours(256)
    assert len(np.unique(colours, axis=0)) == 256
    assert np.array_equal(class_colours(20), colours[:20])
    assert class_colours(2, PALETTE).tolist() == [[200, 0, 0], [0, 200, 0]]
    assert np.array_equal(class_colours(4, PALETTE), colours[:4])


def test_a_mask_is_tinted_where_it_lies_as_a_crop_or_a_full_array():
    full = np.zeros((480, 640), bool)
    full[100:200, 300:350] = True
    pictures = [
        np.array(
            draw_instances(GREY, [[300, 100, 400, 200]], [1], "abc", masks=[m], palette=PALETTE)
        )
        for m in (full, (300, 100, full[100:200, 300:400]))
    ]
    assert np.array_equal(*pictures)
    assert pictures[0][150, 325].tolist() == [50, 150, 50]  # in the mask
    assert pictures[0][150, 375].tolist() == [100, 100, 100]  # only in the box
    assert pictures[0][150, 400].tolist() == [0, 200, 0]  # on the box
    assert (GREY == 100).all()


def test_no_instances_leave_the_image_as_it_is():
    assert np.array_equal(draw_instances(GREY, [], [], "abc", masks=[], scores=[]), GREY)


def test_a_caption_in_a_corner_stays_inside_the_picture():
    def ink(box):
        picture = np.array(draw_instances(GREY, [box], [0], ["Größe"], palette=PALETTE))
        return (picture[..., 1] > 180).sum()

    assert ink([630, 0, 640, 10]) == pytest.approx(ink([300, 200, 310, 210]), rel=0.3)
    assert ink([630, 0, 640, 10]) > 20


def test_a_label_map_is_tinted_and_the_legend_lists_the_classes_present():
    labels = np.full((480, 640), 255, np.uint8)
    labels[:100], labels[100:300] = 0, 2
    picture = np.array(draw_label_map(GREY, labels, "abc", palette=PALETTE))
    assert picture[[50, 200, 400], 10].tolist() == [[150, 50, 50], [50, 50, 150], [100, 100, 100]]
    in_legend = [(picture[480:] == colour).all(axis=2).any() for colour in PALETTE]
    assert in_legend == [True, False, True]


@pytest.mark.parametrize(("shape", "size"), [((30, 40), (480, 360)), ((1000, 2000), (1000, 500))])
def test_tiny_and_huge_images_are_drawn_to_scale(shape, size, monkeypatch):
    monkeypatch.setattr(overlay, "MAX_SIDE", 1000)
    image, right = np.full((*shape, 3), 100, np.uint8), np.zeros(shape, bool)
    right[:, shape[1] // 2 :] = True
    box = [shape[1] // 2, 0, shape[1], shape[0]]
    for picture in (
        draw_instances(image, [box], [0], "a", masks=[right], palette=PALETTE),
        draw_label_map(image, np.where(right, 0, 255), "a", palette=PALETTE, legend=False),
    ):
        assert picture.size == size
        assert picture.getpixel((size[0] // 2 - 8, size[1] // 2)) == (100, 100, 100)
        assert picture.getpixel((size[0] // 2 + 8, size[1] // 2)) == (150, 50, 50)


def test_captions_in_a_crowd_go_to_the_best_and_leave_the_object_visible():
    def draw(scores):
        boxes, labels = [[300, 200, 330, 230]] * len(scores), [0] * len(scores)
        return np.array(draw_instances(GREY, boxes, labels, ["balloon", "kite"], scores=scores))

    crowd = draw([0.4, 0.9, 0.5, 0.8, 0.6])
    assert np.array_equal(crowd, draw([0.9, 0.8]))
    assert (crowd[203:227, 303:327] == 100).all()


def test_a_crowd_gets_outlines_alone_unless_more_is_asked_for():
    corners = np.mgrid[10:630:30, 10:460:30].reshape(2, -1).T
    boxes, masks = (
        np.hstack([corners, corners + 20]),
        [(*c, np.ones((20, 20), bool)) for c in corners],
    )
    arguments = GREY, boxes, [0] * len(boxes), "a"
    picture = np.array(draw_instances(*arguments, masks=masks, palette=PALETTE))
    assert {*map(tuple, picture.reshape(-1, 3).tolist())} == {(100, 100, 100), PALETTE[0]}
    assert (picture != GREY).any(axis=2).sum() == len(boxes) * 4 * 19
    tinted = draw_instances(*arguments, masks=masks, palette=PALETTE, parts="masks")
    assert tinted.getpixel((20, 20)) == (150, 50, 50)
