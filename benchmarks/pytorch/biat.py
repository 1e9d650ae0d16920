"""BiAT (Jiang et al., IJCAI 2020), Algorithm 1."""

import math

import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn

from benchmarks.pytorch.networks import (
    SGD,
    Batch,
    CosineHead,
    Extractor,
    entropy,
    freeze_running_statistics,
    reverse_gradient,
)


def compute_pseudo_labels(predictions: Tensor) -> tuple[Tensor, Tensor]:
    """§4.3: returns a label and a weight for each image, from its steps × classes matrix P."""
    rows = (-entropy(predictions, dim=2)).exp()
    columns = entropy(F.normalize(predictions, p=1, dim=1, eps=1e-30), dim=1).exp()
    h = F.normalize(columns * (rows[..., None] * predictions).sum(1), p=1)
    return h.argmax(1), (-entropy(h)).exp()


class BiAT(nn.Module):
    def __init__(self, config: ConfigDict, class_count: int, fused: bool = False):
        super().__init__()
        self.settings, self.num_steps = config.biat, config.num_steps
        self.relative = config.biat.relative or config.model.freeze == "all"
        self.extractor = Extractor(config)
        self.head = CosineHead(self.extractor.width, class_count, config.model.temperature)
        self.tnet_head = CosineHead(self.extractor.width, class_count, config.model.temperature)
        self.output = self.hnet = nn.Sequential(self.extractor, self.head)
        self.hnet_optimizer = SGD(self.hnet, config.optimizer, fused)
        self.tnet_optimizer = SGD(self.tnet_head, config.optimizer, fused)

    def step(self, batch: Batch, step: int, noise: Tensor | None = None) -> dict[str, Tensor]:
        noise = torch.randn_like(batch.target) if noise is None else noise
        warmup = self.settings.warmup * self.num_steps
        progress = min(1, (step + 1) / min(warmup, self.settings.longest_warmup or warmup))
        evat_weight = self.settings.evat_weight * (1 - math.cos(math.pi * progress)) / 2

        losses = self.accumulate_adversarial_gradients(
            batch, noise, noise.new_full((), evat_weight)
        )
        self.hnet_optimizer.apply_gradients(step)
        self.tnet_optimizer.apply_gradients(step)
        losses["entropy"] = self.accumulate_minimax_gradients(batch.target)
        self.hnet_optimizer.apply_gradients(step)
        return losses

    def accumulate_adversarial_gradients(
        self, batch: Batch, noise: Tensor, evat_weight: Tensor
    ) -> dict[str, Tensor]:
        """Lines 4 to 9. Each term is backpropagated at once, which bounds the memory."""
        s, n = self.settings, len(batch.source)
        x = torch.cat([batch.source, batch.shots]).requires_grad_()
        labels = torch.cat([batch.source_labels, batch.shot_labels])
        features = self.extractor(x)

        tnet_logits = self.tnet_head(features[:n])
        source_in_tnet = F.cross_entropy(tnet_logits, batch.source_labels)
        away_from_target = self.compute_direction(source_in_tnet, tnet_logits, x)
        tnet = F.cross_entropy(self.tnet_head(features[n:].detach()), batch.shot_labels)  # Eq. 12
        tnet.backward()
        clean = F.cross_entropy(logits := self.head(features), labels)  # Eq. 8
        ascent = self.compute_direction(clean, logits, x) if s.unit_cotangents else None
        clean.backward()

        with freeze_running_statistics(self):
            attacked = self.perturb_inputs(
                x, x.grad if ascent is None else ascent, s.epsilon
            )  # Eq. 3
            adapted = self.perturb_inputs(
                batch.source, -away_from_target[:n], s.aat_reach * s.epsilon
            )
            if s.joint_pass:
                logits = self.hnet(torch.cat([attacked, adapted]))
                at = F.cross_entropy(logits[:-n], labels)
                aat = F.cross_entropy(logits[-n:], batch.source_labels)
                (s.at_weight * at + s.aat_weight * aat).backward()
            else:
                at = F.cross_entropy(self.hnet(attacked), labels)  # Eq. 1
                (s.at_weight * at).backward()
                aat = F.cross_entropy(self.hnet(adapted), batch.source_labels)  # Eqs. 6 and 7
                (s.aat_weight * aat).backward()
            evat = self.compute_evat_loss(batch.target, noise)
            (evat_weight * evat).backward()
        losses = {"cross_entropy": clean, "at": at, "aat": aat, "evat": evat, "tnet": tnet}
        return {name: loss.detach() for name, loss in losses.items()}

    def compute_direction(self, loss: Tensor, logits: Tensor, x: Tensor) -> Tensor:
        """Returns the gradient of `loss` with respect to `x`, through `logits`."""
        (cotangent,) = torch.autograd.grad(loss, logits, retain_graph=True)
        if self.settings.unit_cotangents:
            cotangent = F.normalize(cotangent, p=math.inf, eps=1e-30)
        return torch.autograd.grad(logits, x, cotangent, retain_graph=True)[0]

    def perturb_inputs(self, x: Tensor, direction: Tensor, size: float) -> Tensor:
        """x + r, with r along `direction`. For each image ‖r‖ is size · ‖x‖, or size · ‖1‖."""
        reference_norm, direction_norm = (
            torch.linalg.vector_norm(v, dim=tuple(range(1, x.dim())), keepdim=True)
            for v in (x if self.relative else torch.ones_like(x[:1]), direction)
        )
        return (x + size * reference_norm / direction_norm.clamp(min=1e-30) * direction).detach()

    def compute_evat_loss(self, x: Tensor, direction: Tensor) -> Tensor:
        with torch.no_grad():
            clean = self.hnet(x).softmax(1)
        s, predictions = self.settings, []
        for index in range(s.power_steps):
            size = s.xi if index else s.noise_scale * s.xi
            probe = self.perturb_inputs(x, direction, size).requires_grad_()
            log_p = (logits := self.hnet(probe)).log_softmax(1)
            divergence = F.kl_div(log_p, clean, reduction="sum")
            direction = self.compute_direction(divergence, logits, probe)
            predictions.append(log_p.detach().exp())
        labels, weights = compute_pseudo_labels(torch.stack(predictions, dim=1))
        logits = self.hnet(self.perturb_inputs(x, direction, s.evat_epsilon_scale * s.epsilon))
        return (weights * F.cross_entropy(logits, labels, reduction="none")).mean()

    def accumulate_minimax_gradients(self, x: Tensor) -> Tensor:
        """Line 11, Eq. 9: the head raises the entropy, and F lowers it."""
        log_p = self.head(reverse_gradient(self.extractor(x))).log_softmax(1)
        h = -(log_p.exp() * log_p).sum(1).mean()
        (-self.settings.mme_weight * h).backward()
        return h.detach()
