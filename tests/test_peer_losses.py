"""The baselines' losses, compared with skada's, or with their formulas where skada has none."""

import itertools

import jax
import numpy as np
import pytest
import torch
from skada.deep import CDANLoss, DANNLoss
from skada.deep.losses import _maximum_mean_discrepancy, dan_loss, mcc_loss
from skada.deep.modules import GradientReversalLayer
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
from torch.distributions import Categorical, kl_divergence

from biat_tsc import methods
from biat_tsc.methods.baselines import cat, dan, vat
from biat_tsc.methods.batch import Batch
from biat_tsc.models.convnets import SmallNet
from biat_tsc.models.network import Bottleneck, Head, Network

CLASS_COUNT, FEATURE_DIM, STEP = 4, SmallNet.width, 700
ADVERSARY = {"dropout": 0.0, "hidden": 16, "ramp_steps": 1000, "reversal": 0.4}
REVERSAL = 0.4 * np.tanh(STEP / 1000)
KEY = jax.random.key(0)


class LossCase:
    """A method on cached features under a linear head, with the same values as PyTorch tensors."""

    def __init__(self, name, **fields):
        random = np.random.default_rng(0)
        source, target = (
            random.normal(shift, 4, (count, FEATURE_DIM)).astype(np.float32)
            for shift, count in ((0, 6), (1, 9))
        )
        labels = random.integers(CLASS_COUNT, size=6)
        self.batch = Batch(source, labels, source[:0], labels[:0], target, np.arange(9))
        network = Network(
            SmallNet().split_stages("all")[1], Bottleneck(width=0), Head(classes=CLASS_COUNT)
        )
        self.method = methods.get_method_class(name)(network=network, num_steps=1000, **fields)
        shapes = jax.eval_shape(lambda: self.method.init(KEY, self.batch, None, 9))
        self.state = jax.tree.map(
            lambda x: random.normal(0, 0.05, x.shape).astype(x.dtype), shapes
        )._replace(step=np.int32(STEP))
        weights = jax.tree.map(torch.tensor, self.state.weights)
        self.params = {module: variables["params"] for module, variables in weights.items()}
        self.source, self.target = torch.tensor(source), torch.tensor(target, requires_grad=True)

    def compute_logits(self, features):
        return apply_dense(self.params["head"], features)

    def assert_term_matches(self, term, expected, check_gradient=True):
        """Checks the logged `term`, and its gradient with respect to the target features."""

        def compute_term(target):
            return self.method.update(self.state, self.batch._replace(target=target), KEY)[1][term]

        value, gradient = jax.jit(jax.value_and_grad(compute_term))(self.batch.target)
        assert float(value) == pytest.approx(expected.item(), rel=1e-4)
        if check_gradient:
            (expected_gradient,) = torch.autograd.grad(expected, self.target)
            np.testing.assert_allclose(
                gradient, expected_gradient, atol=1e-3 * expected_gradient.abs().max().item()
            )


def apply_dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def discriminate(layers, inputs):
    """Returns the target probability after a gradient reversal, like skada's discriminators."""
    x = GradientReversalLayer.apply(inputs, REVERSAL)
    x = apply_dense(layers["hidden2"], apply_dense(layers["hidden1"], x).relu()).relu()
    return 1 - apply_dense(layers["output"], x)[:, 0].sigmoid()


def condition_on_predictions(case, features):
    p = case.compute_logits(features).softmax(1).detach()
    return torch.einsum("nc,nd->ncd", p, features)


def test_mcc_matches_skada():
    case = LossCase("mcc", weight=2.0, temperature=2.5)
    # skada differentiates through the per-sample weights, and MCC's reference code does not.
    case.assert_term_matches(
        "confusion", 2 * mcc_loss(case.compute_logits(case.target), T=2.5), check_gradient=False
    )


def test_dann_matches_skada():
    # skada sums the two domains' means and this package averages them, hence the weight.
    case = LossCase("dann", weight=2.0, **ADVERSARY)
    probabilities = [
        discriminate(case.params["discriminator"], f) for f in (case.source, case.target)
    ]
    case.assert_term_matches("domain", DANNLoss()(*probabilities))


def test_cdan_matches_skada():
    case = LossCase("cdan", weight=2.0, **ADVERSARY)
    domains = case.source, case.target
    layers = case.params["discriminator"]
    probabilities = [
        discriminate(layers, condition_on_predictions(case, f).flatten(1)) for f in domains
    ]
    case.assert_term_matches("domain", CDANLoss()(*probabilities, *domains))


@pytest.mark.parametrize("detached", [False, True])
def test_cdan_e_matches_its_formula(detached):
    """CDAN's code reverses the entropy's gradient too, and divides by detached sums."""
    case, total = LossCase("cdan_e", weight=2.0, detach_weights=detached, **ADVERSARY), 0
    for label, f in enumerate((case.source, case.target)):
        probability = discriminate(
            case.params["discriminator"], condition_on_predictions(case, f).flatten(1)
        )
        entropy = Categorical(logits=case.compute_logits(f)).entropy()
        weight = 1 + GradientReversalLayer.apply(entropy, 0 if detached else REVERSAL).neg().exp()
        losses = torch.nn.BCELoss(reduction="none")(
            probability, torch.full_like(probability, label)
        )
        total += (weight * losses).sum() / weight.sum().item()
    case.assert_term_matches("domain", total)


def test_mada_sums_one_dann_loss_per_class():
    case, total = LossCase("mada", weight=2.0, **ADVERSARY), 0
    for k in range(CLASS_COUNT):
        layers = jax.tree.map(lambda x, k=k: x[k], case.params["discriminator"]["stacked"])
        probabilities = [
            discriminate(layers, condition_on_predictions(case, f)[:, k])
            for f in (case.source, case.target)
        ]
        total += DANNLoss()(*probabilities)
    case.assert_term_matches("domain", total)


def test_discrepancy_matches_skada_with_its_kernel():
    case, sigmas = LossCase("dan"), [30.0, 90.0]
    distances = euclidean_distances(np.concatenate([case.batch.source, case.batch.target]))
    kernel = sum(np.exp(-distances / sigma) for sigma in sigmas)
    expected = dan_loss(case.source, case.target, sigmas).item()
    assert float(dan.compute_squared_mmd(kernel, len(case.source))) == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("name", ["dan", "jan"])
def test_discrepancy_matches_skada_with_the_papers_kernels(name):
    case = LossCase(name, weight=1.0)
    source, target = case.source, case.target.detach()
    mean = euclidean_distances(torch.cat([source, target]), squared=True).mean()

    def compute_kernel(x, y):
        k = sum(rbf_kernel(x, y, gamma=1 / (2 * mean * 2.0**n)) for n in range(-3, 2))
        if name == "jan":
            k *= rbf_kernel(
                *(case.compute_logits(f).softmax(1) for f in (x, y)), gamma=1 / (2 * 0.92**2)
            )
        return torch.tensor(k)

    case.assert_term_matches(
        "discrepancy",
        _maximum_mean_discrepancy(source, target, compute_kernel),
        check_gradient=False,
    )


@pytest.mark.parametrize(("name", "head_minimizes_entropy"), [("ent", True), ("mme", False)])
def test_entropy_gradients_match_pytorch(name, head_minimizes_entropy):
    """The features minimize the entropy in both methods, and the head only in ENT."""
    case = LossCase(name, weight=1.0)
    kernel = case.params["head"]["kernel"].requires_grad_()
    entropy = Categorical(logits=case.compute_logits(case.target)).entropy().mean()
    feature_gradient, head_gradient = torch.autograd.grad(entropy, (case.target, kernel))

    def compute_loss(target, weights):
        model = case.method.bind_model(case.state._replace(weights=weights), KEY)
        return sum(
            case.method.compute_unlabeled_loss(model, case.batch._replace(target=target)).values()
        )

    features, weights = jax.jit(jax.grad(compute_loss, (0, 1)))(
        case.batch.target, case.state.weights
    )
    np.testing.assert_allclose(features, feature_gradient, atol=1e-6)
    expected = head_gradient if head_minimizes_entropy else -head_gradient
    np.testing.assert_allclose(weights["head"]["params"]["kernel"], expected, atol=1e-5)


def test_vat_matches_its_formula(monkeypatch):
    case = LossCase("vat", weight=1.0, epsilon=0.1, xi=0.05)
    noise = np.random.default_rng(1).standard_normal(case.batch.target.shape, np.float32)
    monkeypatch.setattr(vat, "sample_noise", lambda *_: noise)
    x = case.target.detach()

    def compute_divergence(direction, size):
        r = direction * (size * x.norm(dim=1) / direction.detach().norm(dim=1))[:, None]
        clean, perturbed = (Categorical(logits=case.compute_logits(f)) for f in (x, x + r))
        return kl_divergence(clean, perturbed).mean()

    initial_direction = torch.tensor(noise, requires_grad=True)
    (direction,) = torch.autograd.grad(
        compute_divergence(initial_direction, 0.05), initial_direction
    )
    case.assert_term_matches("vat", compute_divergence(direction, 0.1), check_gradient=False)


def test_cat_terms_match_pairwise_sums():
    random = np.random.default_rng(0)
    source, target = random.normal(0, 1.5, (2, 6, CLASS_COUNT))
    labels, pseudo_labels = np.array([0, 0, 1, 1, 2, 2]), np.array([1, 1, 1, 2, 3, 3])
    source_one_hot, target_one_hot = np.eye(CLASS_COUNT)[labels], np.eye(CLASS_COUNT)[pseudo_labels]

    def compute_pair_loss(i, j):
        distance = np.mean((source[i] - source[j]) ** 2)
        return distance if labels[i] == labels[j] else max(0, 3 - distance)

    pair_losses = [compute_pair_loss(i, j) for i, j in itertools.product(range(6), repeat=2)]
    mean_differences = [
        source[labels == k].mean(0) - target[pseudo_labels == k].mean(0) for k in (1, 2)
    ]
    clustering = jax.jit(cat.compute_clustering_loss)(source, source_one_hot, 3)
    assert float(clustering) == pytest.approx(np.mean(pair_losses), rel=1e-5)
    alignment = jax.jit(cat.compute_alignment_loss)(source, source_one_hot, target, target_one_hot)
    assert float(alignment) == pytest.approx(np.mean(np.square(mean_differences)), rel=1e-5)
