# The import alone of imports.py, for a stock base that has its own `custom_imports`.
_base_ = []

import swin_mm
