"""The networks and the optimizer that the PyTorch methods share."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn

WIDTHS = {"small": 128, "alexnet": 4096, "resnet18": 512, "resnet34": 512, "resnet50": 2048}


class Batch(NamedTuple):
    source: Tensor
    source_labels: Tensor
    shots: Tensor  # Labeled target images; there may be none.
    shot_labels: Tensor
    target: Tensor


class SmallNet(nn.Module):
    """The demo's backbone."""

    def __init__(self, crop: int):
        super().__init__()
        self.conv1, self.conv1_norm = nn.Conv2d(3, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32)
        self.conv2, self.conv2_norm = nn.Conv2d(32, 64, 3, 2, 1, bias=False), nn.BatchNorm2d(64)
        output_size = (crop // 2 + 1) // 2
        self.dense, self.dense_norm = nn.Linear(64 * output_size**2, 128), nn.BatchNorm1d(128)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1_norm(self.conv1(x)).relu()
        x = self.conv2_norm(self.conv2(x)).relu()
        return self.dense_norm(self.dense(x.permute(0, 2, 3, 1).flatten(1))).relu()


def make_backbone(config: ConfigDict) -> nn.Module:
    """Returns one with random weights. A frozen one is empty, since its features are cached."""
    if config.model.freeze == "all":
        return nn.Identity()
    if config.model.backbone == "small":
        return SmallNet(config.data.crop)
    import torchvision  # Slow to import, and the small cases do without it.

    backbone = torchvision.models.get_model(config.model.backbone)
    if config.model.backbone == "alexnet":
        del backbone.classifier[6]
    else:
        backbone.fc = nn.Identity()
    return backbone


class Extractor(nn.Sequential):
    """The papers' F: a backbone, then any bottleneck."""

    def __init__(self, config: ConfigDict):
        inputs = WIDTHS[config.model.backbone]
        self.width = width = config.model.bottleneck or inputs
        layers = OrderedDict()
        if config.model.bottleneck:
            layers["linear"] = nn.Linear(inputs, width)
            if config.model.bottleneck_norm:
                layers |= {"norm": nn.BatchNorm1d(width), "relu": nn.ReLU()}
        super().__init__(
            OrderedDict(backbone=make_backbone(config), bottleneck=nn.Sequential(layers))
        )


class CosineHead(nn.Linear):
    """BiAT §4.1: the cosine between a feature and each class's weights, over a temperature."""

    def __init__(self, width: int, class_count: int, temperature: float):
        super().__init__(width, class_count, bias=False)
        self.temperature = temperature

    def forward(self, features: Tensor) -> Tensor:
        cosines = F.linear(F.normalize(features), F.normalize(self.weight))
        return cosines.type_as(self.weight) / self.temperature


def reverse_gradient(x: Tensor, factor: Tensor | float = 1.0) -> Tensor:
    """Returns x, whose gradient is multiplied by -factor in the backward pass."""
    return x.detach() - factor * (x - x.detach())


def entropy(p: Tensor, dim: int = -1) -> Tensor:
    return torch.special.entr(p).sum(dim)


@contextlib.contextmanager
def freeze_running_statistics(network: nn.Module) -> Iterator[None]:
    """BatchNorm uses the batch's statistics, and does not record them."""
    norms = [m for m in network.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
    for norm in norms:
        norm.track_running_stats = False
    yield
    for norm in norms:
        norm.track_running_stats = True


class SGD(torch.optim.SGD):
    """Pretrained layers have a lower rate, except AlexNet's fc6 and fc7, as in MME's code."""

    def __init__(self, network: nn.Module, settings: ConfigDict, fused: bool):
        slow: list[Tensor] = []
        fast: list[Tensor] = []
        for name, parameter in network.named_parameters():
            pretrained = "backbone." in name and "classifier." not in name
            (slow if pretrained else fast).append(parameter)
        super().__init__(
            [{"params": slow, "scale": settings.backbone_scale}, {"params": fast, "scale": 1.0}],
            momentum=settings.momentum,
            nesterov=settings.nesterov,
            weight_decay=settings.weight_decay,
            fused=fused or None,
        )
        self.rate, self.gamma = settings.learning_rate, settings.decay_gamma
        self.power, self.warmup_steps = settings.decay_power, settings.warmup_steps
        self.clip_norm, self.all_parameters = settings.clip_norm, slow + fast

    def apply_gradients(self, step: int) -> None:
        """Applies the accumulated gradients at this step's learning rate, and clears them."""
        rate = self.rate * (1 + self.gamma * step) ** -self.power
        if step < self.warmup_steps:
            rate *= (step + 1) / self.warmup_steps
        for group in self.param_groups:
            group["lr"] = group["scale"] * rate
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.all_parameters, self.clip_norm)
        self.step()
        self.zero_grad()
