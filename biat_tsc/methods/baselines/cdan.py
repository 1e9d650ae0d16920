"""CDAN and CDAN+E: conditional adversarial domain adaptation."""

from dataclasses import dataclass

from jax import Array
from jax.lax import stop_gradient
from jax.nn import softmax

from biat_tsc.methods.base import Model
from biat_tsc.methods.baselines.dann import DANN
from biat_tsc.methods.losses import certainty
from biat_tsc.models.layers import Subnetwork
from biat_tsc.models.network import Output


@dataclass(frozen=True, kw_only=True)
class CDAN(DANN):
    """Conditional domain adversarial network (Long et al., NeurIPS 2018).

    The discriminator is conditioned on the predictions. The hyperparameters are those of `DANN`.
    """

    def get_discriminator_input(self, output: Output) -> Array:
        """Returns the multilinear map g ⊗ f, with the prediction g detached."""
        g, f = stop_gradient(softmax(output.logits)), output.features
        return (g[:, :, None] * f[:, None, :]).reshape(len(f), -1)

    def extra_parts(self) -> dict[str, tuple[Subnetwork, int]]:
        return {"discriminator": (self.discriminator, self.network.classes * self.network.width)}


@dataclass(frozen=True, kw_only=True)
class CDANE(CDAN):
    """CDAN with entropy conditioning (Long et al., NeurIPS 2018): confident samples weigh more.

    Attributes:
        detach_weights: Whether the sample weights have no gradient. CDAN's code reverses it.
    """

    detach_weights: bool = False

    def compute_domain_loss(self, model: Model, source: Output, target: Output) -> Array:
        def compute_weights(logits: Array) -> Array:
            if self.detach_weights:
                return certainty(stop_gradient(logits))
            return certainty(self.apply_reversal(logits, model.step))

        source_losses, target_losses = self.compute_discriminator_losses(model, source, target)
        source_losses *= compute_weights(source.logits)
        target_losses *= compute_weights(target.logits)
        return (source_losses.mean() + target_losses.mean()) / 2
