"""The baseline of the command rows: stock.py VERB PHOTOS OUT, beside config.py and model.pth."""

import sys

import swin_mm  # noqa: F401  (without its repairs, the stock stack does not run on current torch)


def main(verb: str, photos: str, out: str) -> None:
    from mmengine.config import Config

    config = Config.fromfile("config.py")
    if verb in ("train", "test"):
        from mmengine.runner import Runner

        config.update(work_dir=out, load_from="model.pth")
        getattr(Runner.from_cfg(config), verb)()
    elif config.default_scope == "mmseg":
        from mmseg.apis import MMSegInferencer

        MMSegInferencer(config, "model.pth")(photos, out_dir=out)
    else:
        from mmdet.apis import DetInferencer

        DetInferencer(config, "model.pth")(photos, out_dir=out, no_save_pred=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
