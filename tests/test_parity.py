"""Complete steps of BiAT and TSC, compared with PyTorch versions written from the papers."""

import math

import jax
import numpy as np
import pytest
import torch
import torchvision
from torchvision.models.resnet import BasicBlock, ResNet

from benchmarks.pytorch import networks
from benchmarks.pytorch.biat import BiAT, compute_pseudo_labels
from benchmarks.pytorch.tsc import TSC
from biat_tsc import load_config
from biat_tsc.config.fields import fill_defaults
from biat_tsc.methods import biat
from biat_tsc.methods.batch import Batch
from biat_tsc.models.convnets import ResNet18
from biat_tsc.models.weights import from_torch, to_torch
from biat_tsc.training.build import build_method

CLASS_COUNT, BATCH_SIZE = 5, 4
STEPS = (120, 121)  # Of 1000: every schedule is in progress, and the second step has momentum.

NETWORKS = {
    "resnet": {"model.backbone": "resnet18", "data.crop": 32},
    "small": {"model.backbone": "small", "data.crop": 12, "model.bottleneck_norm": True},
    "features": {"model.backbone": "resnet34", "model.freeze": "all"},
}


@pytest.fixture(autouse=True)
def enable_float64(monkeypatch):
    """In float32, rounding flips a few of a ResNet's ReLUs, and two steps end 3% apart."""
    monkeypatch.setattr(jax.numpy, "float32", jax.numpy.float64)
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def use_shallow_resnet(monkeypatch):
    """One block per stage includes every layer type, and compiles in half the time."""

    def build_resnet(name):
        model = ResNet(BasicBlock, ResNet18.depths)
        # The JAX model rounds the pooled features to float32.
        model.avgpool.register_forward_hook(lambda *arguments: arguments[-1].float().double())
        return model

    monkeypatch.setattr(ResNet18, "depths", (1, 1, 1, 1))
    monkeypatch.setattr(torchvision.models, "get_model", build_resnet)


def make_config(preset, network, fields):
    # A decay strong enough to show in the changes, and a rate that falls within these steps.
    common = {"num_steps": 1000, "optimizer.weight_decay": 0.05, "optimizer.decay_gamma": 0.01}
    common |= {"model.weights": "random", "model.bottleneck": 32}
    config = fill_defaults(load_config(preset, common | NETWORKS[network] | fields))
    config.model.precision = "float64"
    return config


def make_batch(config, seed, shot_count, target_count):
    random, crop = np.random.default_rng(seed), config.data.crop
    shape = (512,) if config.model.freeze == "all" else (crop, crop, 3)

    def sample_images(count, shift):
        x = random.normal(shift, 1, (count, *shape))
        # Unequal norms distinguish per-image from per-batch scaling of a perturbation.
        return (x.T * random.uniform(0.5, 2, count)).T

    labels = random.integers(CLASS_COUNT, size=BATCH_SIZE + shot_count)
    return Batch(
        sample_images(BATCH_SIZE, 0),
        labels[:BATCH_SIZE],
        sample_images(shot_count, 0.3),
        labels[BATCH_SIZE:],
        sample_images(target_count, 0.3),
        labels[:0],
    )


def to_tensor(x):
    return torch.from_numpy(x).permute(0, 3, 1, 2) if x.ndim == 4 else torch.from_numpy(x)


def to_torch_batch(batch):
    return networks.Batch(*map(to_tensor, batch[:5]))


def copy_state_dict(module):
    return {name: value.numpy().copy() for name, value in module.state_dict().items()}


def make_initial_state(modules, shapes):
    """Returns the JAX state at the first of `STEPS`, with the weights of these PyTorch modules."""
    weights = {
        module_name: from_torch(copy_state_dict(module), shapes.weights[module_name], module_name)
        for module_name, module in modules.items()
    }
    weights = jax.tree.map(lambda x: x.astype(np.float64), weights)
    momentum = jax.tree.map(lambda x: np.zeros(x.shape), shapes.momentum)
    return shapes._replace(step=np.int32(STEPS[0]), weights=weights, momentum=momentum)


def get_modules(extractor, head):
    return {"backbone": extractor.backbone, "bottleneck": extractor.bottleneck, "head": head}


def record_biased_variances(network):
    """PyTorch's running variance has Bessel's correction and Flax's does not. This removes it."""

    def remove_bessel_correction(norm, inputs, output):
        if norm.track_running_stats:
            values = inputs[0].detach().transpose(0, 1).flatten(1)
            norm.running_var.data -= norm.momentum * (values.var(1) - values.var(1, correction=0))

    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            module.register_forward_hook(remove_bessel_correction)


def assert_same_changes(before, after, modules):
    """Includes the running statistics. Comparing full values would hide an incorrect update."""
    for module_name, module in modules.items():
        initial, actual = (to_torch(state.weights[module_name]) for state in (before, after))
        expected = copy_state_dict(module)
        assert set(actual) == {name for name in expected if "num_batches" not in name}
        for name in actual:
            change = np.linalg.norm(expected[name] - initial[name])
            error = np.linalg.norm(actual[name] - expected[name]) / change
            assert error < 1e-5, f"{module_name}.{name}"


def assert_same_losses(logs, expected):
    for name, value in expected.items():
        assert float(logs[name]) == pytest.approx(float(value), rel=1e-5), name


@pytest.mark.parametrize("network", ["resnet", "features"])
def test_biat_steps_match_pytorch(network, monkeypatch):
    fields = {"at_weight": 1, "aat_weight": 2, "evat_weight": 3, "mme_weight": 0.7}
    fields |= {"warmup": 0.3, "longest_warmup": 200, "aat_reach": 1.5}
    fields |= {"noise_scale": 3, "evat_epsilon_scale": 2}
    fields |= dict.fromkeys(["joint_pass", "unit_cotangents"], network == "resnet")
    fields |= {"xi": 0.02}  # Smaller probes would magnify the rounding of the pooled features.
    fields = {f"biat.{k}": v for k, v in fields.items()} | {"optimizer.warmup_steps": 150}
    config = make_config("domainnet", network, fields)
    batches = [make_batch(config, step, BATCH_SIZE, 2 * BATCH_SIZE) for step in STEPS]
    noise = np.random.default_rng(0).standard_normal(batches[0].target.shape)
    monkeypatch.setattr(biat, "sample_noise", lambda *_: noise)

    torch.manual_seed(0)
    reference = BiAT(config, CLASS_COUNT).double()
    record_biased_variances(reference)
    modules = get_modules(reference.extractor, reference.head)
    modules["target_head"] = reference.tnet_head
    method, key = build_method(config, CLASS_COUNT), jax.random.key(0)
    state = initial_state = make_initial_state(
        modules, jax.eval_shape(lambda: method.init(key, batches[0], None, 0))
    )

    update = jax.jit(method.update)
    for step, batch in zip(STEPS, batches, strict=True):
        state, logs = update(state, batch, key)
        losses = reference.step(to_torch_batch(batch), step, to_tensor(noise))
        losses["aat"] *= 2
        losses["evat"] *= 3 * (1 - math.cos(math.pi * (step + 1) / 200)) / 2
        losses["minimax_entropy"] = -0.7 * losses.pop("entropy")
        assert_same_losses(logs, losses)
    assert_same_changes(initial_state, state, modules)


@torch.no_grad()
def prepare_competition(tsc, x):
    """Makes the student more confident and partly agreeing, to cover all cases of Eq. 9 and κ."""
    tsc.student.load_state_dict(tsc.teacher.state_dict())
    tsc.student.head.weight += 0.5 * tsc.student.head.weight.roll(1, 0)
    for network, spread in ((tsc.teacher, 1), (tsc.student, 3)):
        network.head.weight *= spread / network(x).std(0).mean()
        network.head.bias -= network(x).mean(0)
    tsc.float().double()  # `from_torch` converts the weights to float32.


@pytest.mark.parametrize(("network", "shot_count"), [("resnet", 0), ("small", BATCH_SIZE)])
def test_tsc_steps_match_pytorch(network, shot_count):
    fields = {"cdan.dropout": 0, "cdan.hidden": 64, "cdan.ramp_steps": 200, "cdan.weight": 1.5}
    fields |= {"cdan.reversal": 0.7, "tsc.student_weight": 0.3, "tsc.delta": 10}
    fields |= {"model.norm_by_domain": not shot_count}  # The preset's two passes, or one.
    fields |= {"model.target_statistics": True, "tsc.min_schedule_steps": 1100 if shot_count else 0}
    fields |= {"model.initializer": "pytorch"}  # A zero bias before BatchNorm would never move.
    config = make_config("office31", network, fields)
    batches = [make_batch(config, step, shot_count, 3 * BATCH_SIZE) for step in STEPS]

    torch.manual_seed(0)
    reference = TSC(config, CLASS_COUNT).double()
    record_biased_variances(reference)
    teacher, student = (
        get_modules(net.extractor, net.head) for net in (reference.teacher, reference.student)
    )
    teacher["discriminator"] = reference.discriminator
    prepare_competition(reference, to_tensor(batches[0].target))
    method, key = build_method(config, CLASS_COUNT), jax.random.key(0)
    shapes = jax.eval_shape(lambda: method.init(key, batches[0], None, 0))
    state = initial_state = make_initial_state(student, shapes)._replace(
        memory=make_initial_state(teacher, shapes.memory)
    )

    update = jax.jit(method.update)
    for step, batch in zip(STEPS, batches, strict=True):
        state, logs = update(state, batch, key)
        losses = reference.step(to_torch_batch(batch), step)
        losses["domain"] *= 1.5
        losses["student"] *= 0.3
        assert 0 < logs["teacher_wins"] < 1 or step > STEPS[0]
        assert_same_losses(logs, losses)
    assert_same_changes(initial_state.memory, state.memory, teacher)
    assert_same_changes(initial_state, state, student)


def test_pseudo_labels_match_where_the_power_steps_disagree():
    """In a complete step the probes are so close that the row and column weights hardly differ."""
    logits = np.random.default_rng(0).normal(0, 3, (200, 3, CLASS_COUNT)).astype(np.float32)
    labels, weights = biat.compute_consensus(logits)
    expected_labels, expected_weights = compute_pseudo_labels(to_tensor(logits).softmax(-1))
    np.testing.assert_array_equal(labels, expected_labels)
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5)
