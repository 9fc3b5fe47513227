"""Score a checkpoint of either task, with the flags of mmdet's and mmseg's tools."""

from argparse import Namespace

from mmengine.config import Config

from swin_mm.config_parts import each
from swin_mm.engine import heap
from swin_mm.engine.stock_flags import stock_config, stock_parser
from swin_mm.errors import UserError, reporting


def save_predictions(config: Config, out: str, semantic: bool) -> None:
    metrics = each(config.test_evaluator)
    if semantic:
        metrics[0]["output_dir"] = out
    elif out.endswith((".pkl", ".pickle")):
        metrics.append({"type": "DumpDetResults", "out_file_path": out})
    else:
        raise UserError(f"--out must name a .pkl file for a detector, not {out}")
    config.test_evaluator = metrics


def draw_predictions(config: Config, arguments: Namespace, semantic: bool) -> None:
    hook = {"draw": True, "interval": 1, "show": arguments.show, "wait_time": arguments.wait_time}
    if semantic:
        hook["type"] = "SegVisualizationHook"
        if arguments.show_dir:
            config.visualizer.save_dir = arguments.show_dir
    else:
        hook |= {"type": "DetVisualizationHook", "test_out_dir": arguments.show_dir}
    config.merge_from_dict({"default_hooks.visualization": hook})


def main() -> None:
    parser = stock_parser(__doc__)
    parser.add_argument("checkpoint", help="a path, URL or Hugging Face id")
    parser.add_argument("--out", help="save predictions: a .pkl file, or a folder of label maps")
    parser.add_argument("--show", action="store_true", help="show each prediction in a window")
    parser.add_argument("--show-dir", help="save each prediction's picture here")
    parser.add_argument("--wait-time", type=float, default=2, help="seconds for each window")
    parser.add_argument("--tta", action="store_true", help="test at several scales (segmentation)")
    arguments = parser.parse_args()
    from swin_mm.engine.launch import testing_runner  # loads torch, which --help need not
    from swin_mm.models import find_family

    config = stock_config(arguments)
    semantic = getattr(find_family(config), "task", None) == "semantic"
    if arguments.out:
        save_predictions(config, arguments.out, semantic)
    if arguments.show or arguments.show_dir:
        draw_predictions(config, arguments, semantic)
    testing_runner(
        config,
        arguments.checkpoint,
        work_dir=arguments.work_dir,
        tta=arguments.tta,
        amp=arguments.amp,
        device=arguments.device,
    ).test()


if __name__ == "__main__":
    heap.is_allowed = True
    with reporting():
        main()
