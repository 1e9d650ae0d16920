"""`adapt` on embeddings as a scikit-learn classifier, with skada's convention for domains."""

import tempfile
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from biat_tsc import api, methods
from biat_tsc.runs import migration
from biat_tsc.utils.errors import UserError

MASKED = -1  # The label of an unlabeled sample.
SOURCE, TARGET = 1, -2  # The domains that skada assumes where none is given.
REQUESTS = {"sample_domain": True, "allow_source": True}


migration.register_pickled_classes()


class InvalidDataError(UserError, ValueError):
    """Invalid training data, for which scikit-learn expects a `ValueError`."""


class AdaptiveClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier that runs `adapt` on embeddings.

    Args:
        method: The name of any method. Without a target, `supervised` is used instead.
        config: Overrides by dotted field name, as for `adapt`.
        mask_target_labels: If False, the target's labels other than -1 are used as annotations.
        random_state: The seed, or a `RandomState` or None from which to draw it.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        classifier_: The `Classifier` that `adapt` returned. Its classes index `classes_`.
        results_: The run's results, with its verdict and its estimated accuracy.
    """

    __metadata_request__fit: ClassVar = {"sample_domain": True}
    __metadata_request__predict = REQUESTS
    __metadata_request__predict_proba = REQUESTS
    __metadata_request__score = REQUESTS

    def __init__(
        self,
        method: str = "committee",
        config: Mapping[str, Any] | None = None,
        mask_target_labels: bool = True,
        random_state: Any = 0,
    ):
        self.method = method
        self.config = config
        self.mask_target_labels = mask_target_labels
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_domain: Any = None) -> Self:
        """Adapts from the source samples to the target samples.

        Args:
            X: Shape (N, D). The embeddings of all domains.
            y: Shape (N,). The labels, with -1 for unlabeled samples.
            sample_domain: Shape (N,). Negative for the target; each other value is one source. By
                default, the unlabeled samples are the target.

        Returns:
            This estimator.

        Raises:
            ValueError: If the arrays are invalid, or if the source has fewer than two classes.
            UserError: If `method` or `config` is invalid.
        """
        X, y = validate_data(self, X, y, dtype=np.float32)
        has_label = (y != MASKED) & (y != str(MASKED))  # In an array of strings it is "-1".
        if sample_domain is None:
            sample_domain = np.where(has_label, SOURCE, TARGET)
        domains = column_or_1d(sample_domain, dtype=float)
        check_consistent_length(y, domains)
        is_target = domains < 0
        has_label &= ~(is_target & self.mask_target_labels)
        is_source, is_annotated = has_label & ~is_target, has_label & is_target

        check_classification_targets(y[has_label])
        if (count := len(np.unique(y[is_source]))) < 2:
            raise InvalidDataError(f"The source needs at least two classes, and has {count} class.")
        labels = np.full(len(y), MASKED)
        self.classes_, labels[has_label] = np.unique(y[has_label], return_inverse=True)

        sources = (is_source & (domains == domain) for domain in np.unique(domains[is_source]))
        with tempfile.TemporaryDirectory() as workdir:
            self.classifier_ = api.adapt(
                [(X[mask], labels[mask]) for mask in sources],
                X[is_target] if is_target.any() else X,
                labeled=(X[is_annotated], labels[is_annotated]) if is_annotated.any() else None,
                workdir=workdir,
                config=self._build_overrides(has_target=is_target.any()),
            )
        self.results_ = self.classifier_.results
        return self

    def predict_proba(
        self, X: Any, sample_domain: Any = None, allow_source: bool = True
    ) -> np.ndarray:
        """Computes class probabilities. One classifier serves every domain.

        Args:
            X: Shape (N, D). Embeddings.
            sample_domain: Ignored. skada passes it.
            allow_source: Ignored. skada passes it.

        Returns:
            Shape (N, C), in the order of `classes_`. A row with a sentinel value is uniform.

        Raises:
            NotFittedError: If `fit` has not been called.
        """
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float32, reset=False)
        p = np.zeros((len(X), len(self.classes_)))
        p[:, np.array(self.classifier_.classes, int)] = self.classifier_.predict_proba(X)
        p[np.isnan(p).any(1)] = 1  # Unreadable. scikit-learn requires finite probabilities.
        return p / p.sum(1, keepdims=True)

    def predict(self, X: Any, sample_domain: Any = None, allow_source: bool = True) -> np.ndarray:
        """Returns the (N,) most probable labels. The arguments are those of `predict_proba`."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        sample_domain: Any = None,
        allow_source: bool = True,
    ) -> float:
        """Returns the accuracy on `X` and `y` as a fraction, weighted by `sample_weight`."""
        return super().score(X, y, sample_weight)

    def __getstate__(self) -> dict[str, Any]:
        """Holds the classifier in its stored form, so that a pickle names no internal class."""
        state = dict(super().__getstate__())
        if "classifier_" in state:
            state["classifier_"] = self.classifier_.to_stored_form()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "classifier_" in state:
            from biat_tsc.inference.classifier import Classifier  # It imports JAX.

            stored = migration.migrate_pickled_classifier(state["classifier_"])
            state = state | {"classifier_": Classifier.from_stored_form(stored)}
        super().__setstate__(state)

    def _build_overrides(self, has_target: bool) -> dict[str, Any]:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        fields = {"method": self.method, "seed": seed, "report": False, **(self.config or {})}
        if has_target:
            return fields
        prefixes = tuple(f"{section}." for section in methods.get_sections(fields["method"]))
        fields = {k: v for k, v in fields.items() if not k.startswith(prefixes)}
        return fields | {"method": "supervised"}
