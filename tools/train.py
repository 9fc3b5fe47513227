"""Train a detector or a segmentor from a config, with the flags of mmdet's and mmseg's tools."""

from swin_mm.engine import heap
from swin_mm.engine.stock_flags import stock_config, stock_parser
from swin_mm.errors import UserError, reporting


def main() -> None:
    parser = stock_parser(__doc__)
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="CHECKPOINT",
        help="continue the run in the work directory, or the one that saved CHECKPOINT",
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate by the images a step over auto_scale_lr.base_batch_size",
    )
    arguments = parser.parse_args()
    from swin_mm.engine.launch import training_runner  # loads torch, which --help need not

    config = stock_config(arguments)
    if arguments.auto_scale_lr:
        if "base_batch_size" not in (config.get("auto_scale_lr") or {}):
            raise UserError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config")
        config.auto_scale_lr.enable = True
    training_runner(
        config,
        work_dir=arguments.work_dir,
        resume=arguments.resume == "auto" or arguments.resume,
        amp=arguments.amp,
        device=arguments.device,
    ).train()


if __name__ == "__main__":
    heap.is_allowed = True
    with reporting():
        main()
