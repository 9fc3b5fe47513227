optim_wrapper = dict(
    type="OptimWrapper",
    constructor="swin_mm.NoDecayConstructor",  # no weight decay on norms and bias tables
    optimizer=dict(type="AdamW", betas=(0.9, 0.999)),
)
effective_batch_size = 16  # kept on any number of devices, by accumulating gradients
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
