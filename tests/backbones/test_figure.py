import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_figure_in_the_docs_shows_the_current_layouts():
    figure = runpy.run_path(ROOT / "tools/draw_windows.py")["draw"]()
    assert figure == (ROOT / "docs/images/windows.svg").read_text()
    # A corner token sees a whole 4×4 window, except where the shift leaves it a quarter.
    assert [panel.count("<circle") for panel in figure.split("<g ")[1:]] == [16, 4, 16]
