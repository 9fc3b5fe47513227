"""The runner: its loops, batches, checkpoints, processes and optimisers."""

from swin_mm.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIMIZERS, RUNNERS

RUNNERS.declare("swin_mm.engine.runner", "Runner")
OPTIMIZERS.declare("swin_mm.engine.muon", "MuonAdamW")
OPTIM_WRAPPER_CONSTRUCTORS.declare("swin_mm.engine.decay", "NoDecayConstructor")
