from copy import deepcopy
from functools import partial

import pytest
import torch
from mmengine.optim.optimizer import amp_optimizer_wrapper

from swin_mm.engine import base_runner
from swin_mm.engine.launch import training_runner
from swin_mm.errors import UserError
from swin_mm.models.devices import amp_dtype

CUSTOM_KEYS = "optim_wrapper.paramwise_cfg.custom_keys"
NO_VALIDATION = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)


def built_optimizer(config, folder):
    runner = training_runner(config, work_dir=folder)
    wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.scale_lr(wrapper, runner.auto_scale_lr)
    return wrapper.optimizer


def test_a_step_is_gradient_descent_on_the_mean_loss_of_its_images(
    run_config, tripwire, tmp_path, capsys
):
    """Five images at batch 2, so that the last pass has one image and a smaller share."""
    config = run_config(options=NO_VALIDATION | dict(effective_batch_size=6, param_scheduler=None))
    config.train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=1)
    config.optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.1))
    runner, start = training_runner(config, work_dir=tmp_path), {}
    tripwire(runner, "before_train", 0, lambda r: start.update(deepcopy(r.network.state_dict())))
    model = runner.train()
    trained = deepcopy(dict(model.named_parameters()))

    model.load_state_dict(start)
    (step,) = runner.train_dataloader.load(0, 1)
    assert [len(batch.indices) for batch in step] == [2, 2, 1]
    loss = 0
    for batch in step:
        batch.seed_model()
        losses = model.loss(**model.data_preprocessor(batch.data, True))
        loss += (losses["decode.loss_ce"] + losses["aux.loss_ce"]) * len(batch.indices) / 5
    loss.backward()
    torch.testing.assert_close(trained, {k: p - 0.1 * p.grad for k, p in model.named_parameters()})
    assert runner.record.losses == pytest.approx([loss.item()])
    line = "6 images a step: 3 x 2, over 1 cpu process with gradient accumulation; BatchNorm sees 2"
    assert line in capsys.readouterr().out


def test_adamw_is_fused_over_few_groups_with_stock_settings(run_config, tmp_path):
    optimizer = built_optimizer(run_config(), tmp_path)
    assert all(group["fused"] for group in optimizer.param_groups)
    assert len(optimizer.param_groups) <= 3
    for group in optimizer.param_groups:
        assert group["weight_decay"] == 0.01 or all(
            p.ndim == 1 or len(p) == 13**2 for p in group["params"]
        )


def test_the_learning_rate_scales_with_the_accumulated_batch(run_config, tmp_path):
    options = dict(effective_batch_size=8, auto_scale_lr=dict(enable=True, base_batch_size=16))
    optimizer = built_optimizer(run_config(options=options), tmp_path)
    assert {group["lr"] for group in optimizer.param_groups} == {1e-3 / 2}


def test_custom_keys_that_match_nothing_are_refused(run_config, tmp_path):
    with pytest.raises(UserError, match="'layernorm', which is part of no parameter"):
        built_optimizer(run_config(options={f"{CUSTOM_KEYS}.layernorm.decay_mult": 0}), tmp_path)


def test_a_diverging_run_stops_and_keeps_the_last_good_checkpoint(run_config, results, tmp_path):
    options = {"optim_wrapper.optimizer.lr": 1e6, "default_hooks.checkpoint.interval": 1}
    with pytest.raises(UserError, match=r"diverged at iteration \d: .*, on .*\d\.png") as e:
        training_runner(run_config(options=options | NO_VALIDATION), work_dir=tmp_path).train()
    kept = results(tmp_path).checkpoint()
    assert f"diverged at iteration {kept['meta']['iter'] + 1}" in str(e.value)
    assert all(tensor.isfinite().all() for tensor in kept["state_dict"].values())


def test_a_bad_gradient_never_reaches_the_weights(run_config, tmp_path):
    runner = training_runner(run_config(), work_dir=tmp_path)
    weight = runner.network.decode_head.conv_seg.weight
    weight.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(UserError, match="iteration 1: the gradient is not finite"):
        runner.train()
    assert weight.isfinite().all()


@pytest.mark.parametrize(
    ("device", "native", "asked", "expected"),
    [
        ("cuda", True, None, torch.bfloat16),
        ("cuda", True, "float16", torch.float16),
        ("cuda", False, None, torch.float16),
        ("cpu", True, None, torch.bfloat16),
        ("cpu", False, None, None),
    ],
)
def test_amp_picks_what_the_device_is_fast_at(device, native, asked, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    monkeypatch.setattr("swin_mm.ops.dispatch.has_bfloat16", lambda: native)
    assert amp_dtype(torch.device(device), asked) == expected


@pytest.mark.parametrize("name", ["upernet_shuffle-t", "cascade-mask-rcnn_swin-t"])
def test_bfloat16_gives_nearly_the_float32_loss(name, run_config, tmp_path, monkeypatch):
    monkeypatch.setattr(base_runner, "amp_dtype", lambda *_: torch.bfloat16)
    config = run_config(name, NO_VALIDATION | {"train_dataloader.dataset.indices": 2})
    config.train_cfg = dict(type="IterBasedTrainLoop", max_iters=1)
    losses = []
    for amp in (False, True):
        runner = training_runner(config, work_dir=tmp_path / str(amp), amp=amp)
        runner.train()
        losses += runner.record.losses
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


def test_the_float16_scaler_skips_its_overflows_and_resumes(
    run_config, tiny_config, tmp_path, monkeypatch
):
    """With torch's CPU scaler in the place of CUDA's."""
    monkeypatch.setattr(base_runner, "amp_dtype", lambda *_: torch.float16)
    monkeypatch.setattr(amp_optimizer_wrapper, "is_cuda_available", lambda: True)
    monkeypatch.setattr(amp_optimizer_wrapper, "GradScaler", partial(torch.amp.GradScaler, "cpu"))
    config = run_config(options=NO_VALIDATION)
    config.model = tiny_config("upernet_swin-t").model  # our kernels would keep to float32
    config.optim_wrapper.update(type="AmpOptimWrapper", loss_scale=dict(init_scale=2.0**40))
    for steps in (1, 2):
        config.train_cfg.max_iters = steps
        runner = training_runner(config, work_dir=tmp_path, resume=steps > 1)
        assert all(parameter.isfinite().all() for parameter in runner.train().parameters())
        assert runner.optim_wrapper.loss_scaler.get_scale() == 2.0 ** (40 - steps)
