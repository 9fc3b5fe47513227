"""Training and testing: the runner, its loops, the metrics and the fine-tuning recipe."""

from swin_mm.registry import METRICS, RUNNERS

RUNNERS.declare("swin_mm.training.runner", "Runner")
METRICS.declare("swin_mm.training.metrics", "CocoMetric", "IoUMetric")
