"""The only place that patches OpenMMLab. Each patch states its fault and has a test.

Every module here is imported with the package. A patch waits, through
`wrapt.when_imported`, until its target is imported, so none of them loads torch early.
"""

import pkgutil
from importlib import import_module

try:
    import cv2  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"OpenCV cannot be imported ({error}). mmengine asks for the desktop build, which needs "
        "libGL. On a server, run: pip uninstall -y opencv-python && "
        "pip install --force-reinstall --no-deps opencv-python-headless"
    ) from error

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
