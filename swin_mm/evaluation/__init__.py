"""The metrics. Each leaves on `details` the plain data that a report needs."""

from swin_mm.registry import METRICS

METRICS.declare("swin_mm.evaluation.coco", "CocoMetric")
METRICS.declare("swin_mm.evaluation.iou", "IoUMetric")
