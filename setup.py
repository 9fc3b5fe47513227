"""Packages the top-level configs inside `swin_mm`. Everything else is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

configs = [
    f"swin_mm.{name}"
    for name in find_namespace_packages(include=["configs*"], exclude=["*__pycache__"])
]
setup(
    packages=find_namespace_packages(include=["swin_mm", "swin_mm.*"], exclude=["*__pycache__"])
    + configs,
    package_dir={"swin_mm": "swin_mm", "swin_mm.configs": "configs"},
    package_data={"swin_mm.visuals": ["*.html"]},
)
