"""The baseline without adaptation."""

from dataclasses import dataclass

from biat_tsc.methods.base import Logs, Method, Model
from biat_tsc.methods.batch import Batch
from biat_tsc.methods.losses import cross_entropy


@dataclass(frozen=True, kw_only=True)
class Supervised(Method):
    """Cross-entropy on the labeled samples: "source only", or "S+T" if there are shots."""

    def loss(self, model: Model, batch: Batch) -> Logs:
        return {"cross_entropy": cross_entropy(model(batch.labeled).logits, batch.labels).mean()}
