# Listed before any `mmdet::` or `mmseg::` base: those resolve only once swin_mm is imported.
# `_base_` must come before the import, or mmengine reads the file in its lazy mode.
_base_ = []

import swin_mm

custom_imports = dict(imports=["swin_mm"])  # a dumped config keeps this and loses the import
runner_type = "swin_mm.Runner"
