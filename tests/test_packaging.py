import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in ("swin_mm", "configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)

    code = "import swin_mm; print(swin_mm.openmmlab.config.load_config('upernet_swin-b').filename)"
    found = subprocess.run(
        [sys.executable, "-c", code], cwd=site, check=True, capture_output=True, text=True
    )
    assert (site / found.stdout.strip()).is_relative_to(site / "swin_mm/configs")
    assert (site / "swin_mm/visuals/report.html").is_file()
    modules = {path.relative_to(ROOT) for path in (ROOT / "swin_mm").rglob("*.py")}
    assert all((site / module).is_file() for module in modules)
