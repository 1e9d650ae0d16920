"""TSC (Xiao, Liu and Wu) with a CDAN teacher, Algorithm 1."""

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn

from benchmarks.pytorch.networks import (
    SGD,
    Batch,
    Extractor,
    freeze_running_statistics,
    reverse_gradient,
)


class Classifier(nn.Module):
    def __init__(self, config: ConfigDict, class_count: int):
        super().__init__()
        self.extractor = Extractor(config)
        self.head = nn.Linear(self.extractor.width, class_count)
        if config.model.initializer == "xavier":
            for layer in (*self.extractor.bottleneck[:1], self.head):
                nn.init.xavier_normal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.extractor(x))


class Discriminator(nn.Module):
    """The logit that a row comes from the source."""

    def __init__(self, width: int, hidden: int, dropout: float):
        super().__init__()
        self.hidden1, self.hidden2 = nn.Linear(width, hidden), nn.Linear(hidden, hidden)
        self.output, self.dropout = nn.Linear(hidden, 1), nn.Dropout(dropout)

    def forward(self, h: Tensor) -> Tensor:
        h = self.dropout(self.hidden1(h).relu())
        return self.output(self.dropout(self.hidden2(h).relu()))[:, 0]


def compute_kappa(first: Tensor, second: Tensor) -> Tensor:
    """Cohen's κ: 1 minus the ratio of the observed disagreement to that expected by chance."""
    differ = (first[:, None] != second).float()
    return (differ.mean() - differ.diagonal().mean()) / differ.mean().clamp(min=1e-6)


class TSC(nn.Module):
    def __init__(self, config: ConfigDict, class_count: int, fused: bool = False):
        super().__init__()
        self.cdan, self.tsc, self.num_steps = config.cdan, config.tsc, config.num_steps
        self.norm_by_domain = config.model.norm_by_domain
        self.target_statistics = config.model.target_statistics
        self.teacher = Classifier(config, class_count)
        self.output = self.student = Classifier(config, class_count)
        width = self.teacher.extractor.width * class_count
        self.discriminator = Discriminator(width, self.cdan.hidden, self.cdan.dropout)
        networks = nn.ModuleList([self.teacher, self.discriminator]), self.student
        self.optimizers = [SGD(network, config.optimizer, fused) for network in networks]

    def step(self, batch: Batch, step: int) -> dict[str, Tensor]:
        reversal = self.cdan.reversal * math.tanh(step / self.cdan.ramp_steps)
        progress = step / max(self.num_steps, self.tsc.min_schedule_steps)
        threshold = 1 / (1 + math.exp(-self.tsc.delta * progress))  # Eq. 8
        schedules = [batch.target.new_full((), value) for value in (reversal, threshold)]
        losses = self.accumulate_gradients(batch, *schedules)
        for optimizer in self.optimizers:
            optimizer.apply_gradients(step)
        return losses

    def accumulate_gradients(
        self, batch: Batch, reversal: Tensor, threshold: Tensor
    ) -> dict[str, Tensor]:
        """Accumulates the gradients of Eq. 10."""
        labels = torch.cat([batch.source_labels, batch.shot_labels])
        n, targets = len(batch.source), len(batch.target)
        x = torch.cat([batch.source, batch.shots, batch.target])
        if self.norm_by_domain:
            with (
                freeze_running_statistics(self.teacher) if self.target_statistics else nullcontext()
            ):
                labeled = self.teacher.extractor(x[:-targets])
            f = torch.cat([labeled, self.teacher.extractor(x[-targets:])])
        else:
            f = self.teacher.extractor(x)
        logits = self.teacher.head(f)
        cross_entropy = F.cross_entropy(logits[:-targets], labels)  # Eq. 2

        g = logits.detach().softmax(1)
        h = (g[:, :, None] * reverse_gradient(f, reversal)[:, None]).flatten(1)  # Eq. 4
        d = self.discriminator(h)
        domain = -(F.logsigmoid(d[:n]).mean() + F.logsigmoid(-d[-targets:]).mean()) / 2  # Eq. 5
        (cross_entropy + self.cdan.weight * domain).backward()

        logits = self.student(torch.cat([batch.shots, batch.target]))
        p1, y1 = g[-targets:].max(1)
        p2, y2 = logits[-targets:].detach().softmax(1).max(1)
        if self.tsc.earned_say:
            threshold = threshold * compute_kappa(y1, y2)
        winners = torch.where((p1 > threshold) | (p1 > p2), y1, y2)  # Eq. 9
        student = F.cross_entropy(logits, torch.cat([batch.shot_labels, winners]))  # Eq. 6
        (self.tsc.student_weight * student).backward()
        losses = {"cross_entropy": cross_entropy, "domain": domain, "student": student}
        return {name: loss.detach() for name, loss in losses.items()}
