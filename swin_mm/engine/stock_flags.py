"""The flags that tools/train.py and tools/test.py share with mmdet's and mmseg's."""

from argparse import ArgumentParser, Namespace

from mmengine.config import Config, DictAction

from swin_mm.openmmlab.config import load_config


def stock_parser(description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description=description, suggest_on_error=True)
    parser.add_argument("config", help="a config file, or a model's short name")
    parser.add_argument("--work-dir", help="where results go (default: work_dirs/<config name>)")
    parser.add_argument("--amp", action="store_true", help="use mixed precision")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--cfg-options", nargs="+", action=DictAction, metavar="K=V", help="override config values"
    )
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        default="none",
        help="what started the processes",
    )
    parser.add_argument("--local_rank", "--local-rank", type=int, help="set by the launcher")
    return parser


def stock_config(arguments: Namespace) -> Config:
    options = {"launcher": arguments.launcher, **(arguments.cfg_options or {})}
    return load_config(arguments.config, options)
