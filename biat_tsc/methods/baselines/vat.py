"""VAT: virtual adversarial training."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from biat_tsc.methods import losses
from biat_tsc.methods.base import CLASSIFIER, Logs, Model, State
from biat_tsc.methods.baselines.supervised import Supervised
from biat_tsc.methods.batch import Batch
from biat_tsc.methods.losses import sample_noise


@dataclass(frozen=True, kw_only=True)
class VAT(Supervised):
    """Virtual adversarial training (Miyato et al., TPAMI 2018); Eq. 4 and 5 of the BiAT paper.

    Attributes:
        weight: The weight of the KL divergence between clean and perturbed target predictions.
        epsilon: ε, the root mean square of a perturbation.
        xi: ξ, the root mean square of the probe in the one power iteration.
        relative: Whether ε and ξ are fractions of each image's root mean square. On features
            they always are.
    """

    weight: float = 1.0
    epsilon: float = 0.06
    xi: float = 0.02
    relative: bool = False

    traced_fields: ClassVar = (*Supervised.traced_fields, "weight", "epsilon", "xi")

    def stages(self, state: State, batch: Batch, key: Array) -> tuple[State, Logs]:
        search, x = self.bind_model(state, key).for_direction_search(), batch.target
        clean, noise = search.probe(x), sample_noise(search.key, x, self.axis_name)
        relative = self.relative or not self.network.backbone.takes_images
        per_image = not search.has_batch_norm
        direction, _ = losses.run_power_iteration(
            search.probe, x, clean, noise, [self.xi], relative, per_image, self.axis_name
        )
        perturbed = x + losses.scale_perturbation(direction, x, self.epsilon, relative)

        def compute_loss(model: Model) -> Logs:
            terms = self.loss(model, batch)
            model.target(batch)  # Updates BatchNorm's running statistics on the clean target.
            divergence = losses.kl_divergence(clean, model.probe(perturbed))
            return terms | {"vat": self.weight * divergence.mean()}

        return self.descend(state, CLASSIFIER, compute_loss, key)
