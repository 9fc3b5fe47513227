"""Images and datasets: one reader per format, one description, checks, mmengine datasets."""

from swin_mm.data.checks import check_dataset, format_summary, inspect_dataset, summarise
from swin_mm.data.hold_out import SplitRecord
from swin_mm.data.images import IMAGE_SUFFIXES, MAX_PIXELS, load_image
from swin_mm.data.info import IGNORE, DatasetInfo, Instance, Sample
from swin_mm.data.options import ReadOptions
from swin_mm.data.reading import Places, read_dataset
from swin_mm.registry import DATASETS, TRANSFORMS

DATASETS.declare("swin_mm.data.datasets", "InstanceDataset", "SemanticDataset")
TRANSFORMS.declare("swin_mm.data.datasets", "LoadImage", "LoadLabelMap")
TRANSFORMS.declare("swin_mm.data.crops", "LoadCrop")

__all__ = [
    "IGNORE",
    "IMAGE_SUFFIXES",
    "MAX_PIXELS",
    "DatasetInfo",
    "Instance",
    "Places",
    "ReadOptions",
    "Sample",
    "SplitRecord",
    "check_dataset",
    "format_summary",
    "inspect_dataset",
    "load_image",
    "read_dataset",
    "summarise",
]
