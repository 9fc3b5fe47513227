optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", betas=(0.9, 0.999)),
    # Norms are matched by type, so that those named `bn`, or only numbered, are not missed.
    paramwise_cfg=dict(
        norm_decay_mult=0.0, custom_keys=dict(relative_position_bias_table=dict(decay_mult=0.0))
    ),
)
effective_batch_size = 16  # kept on any number of devices, by accumulating gradients
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
