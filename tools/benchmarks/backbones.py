"""The backbone alone: ours, mmdet's, and other libraries' Swins."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Settings, Workload
from benchmarks.models import DETECTION_SIZE, build, image, model_config
from swin_mm.ops.cpu.matmul import matmul


class _Peer(nn.Module):
    """Another library's Swin, returning its four stages' maps."""

    def __init__(self, library: str, size: tuple[int, int], config: Any) -> None:
        super().__init__()
        self.library, depths, heads = library, list(config.depths), list(config.num_heads)
        options: dict[str, Any]
        common = {"embed_dim": config.embed_dims, "depths": depths, "num_heads": heads}
        if library == "timm":
            import timm

            name = "swin_tiny_patch4_window7_224"
            options = {"features_only": True, "img_size": size, "drop_path_rate": 0}
            self.swin: Any = timm.create_model(name, **common, **options)
        elif library == "torchvision":
            from torchvision.models import SwinTransformer

            options = {"patch_size": [4, 4], "window_size": [7, 7], "stochastic_depth_prob": 0}
            self.swin = SwinTransformer(**common, **options).features
        else:
            from transformers import SwinBackbone, SwinConfig

            options = {"out_indices": [1, 2, 3, 4], "drop_path_rate": 0}
            self.swin = SwinBackbone(SwinConfig(**common, **options))

    def forward(self, x: Tensor) -> list[Tensor]:
        if self.library == "torchvision":
            return [x := layer(x) for layer in self.swin][1::2]
        return self.swin(x).feature_maps if self.library == "transformers" else self.swin(x)


class Backbone(Workload):
    """The forward pass or both passes, without drop path. A name ending "compiled" compiles."""

    def __init__(self, backward: bool, settings: Settings, name: str) -> None:
        super().__init__(settings, name)
        library, size = name.split()[0], self.scaled(DETECTION_SIZE)
        model = f"cascade-mask-rcnn_{'shuffle' if 'Shuffle' in name else 'swin'}"
        model += f"-{settings.model_size}"
        config = model_config(model, stock=library != "swin_mm", attention=settings.attention)
        config.model.backbone.drop_path_rate = 0
        torch.backends.cudnn.benchmark = False
        self.comparable = library in ("swin_mm", "stock") and "Shuffle" not in name
        if library in ("swin_mm", "stock"):
            self.module = build(config.model.backbone, self.device)
        else:
            self.module = _Peer(library, size, config.model.backbone).to(self.device)
        self.module.train(backward)
        self.forward = torch.compile(self.module) if name.endswith("compiled") else self.module
        images = torch.stack([image(index, size) for index in range(settings.batch or 1)])
        self.images, self.backward = (images.to(self.device) - 128.0) / 64, backward

    def run(self) -> None:
        self.module.zero_grad()
        with torch.set_grad_enabled(self.backward), self.autocast():
            maps = self.forward(self.images)
        if self.backward:
            torch.autograd.backward(maps, [level.detach().sin() for level in maps])
        self.last_map = maps[-1].detach()

    def output(self) -> dict[str, np.ndarray] | None:
        if not self.comparable:
            return None
        found = {"features": self.last_map}
        if self.backward:
            found["gradient"] = self.module.patch_embed.projection.weight.grad
        return {key: value.float().cpu().numpy() for key, value in found.items()}

    def saved_mib(self) -> float:
        """The memory that the forward pass keeps for the backward pass, apart from the weights."""
        saved = {}

        def record(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(record, lambda x: x), self.autocast():
            self.forward(self.images)
        for weight in self.module.parameters():
            saved.pop(weight.untyped_storage().data_ptr(), None)
        return sum(saved.values()) / 2**20


class MatrixProduct(Workload):
    """A large matrix product, for the machine's peak rate."""

    def __init__(self, settings: Settings, name: str) -> None:
        super().__init__(settings, name)
        side = 2048 if self.device.type == "cpu" else 8192
        dtype = torch.bfloat16 if settings.amp and self.device.type != "cpu" else torch.float32
        self.matrices = torch.randn(3, side, side, device=self.device, dtype=dtype)

    def run(self) -> None:
        a, b, out = self.matrices
        matmul(a, b, out, rounds=self.settings.amp and a.is_cpu)

    def flops_per_second(self) -> float:
        return 2 * self.matrices.shape[1] ** 3 / min(self.seconds() for _ in range(6))
