"""The optimizer's fields, compared with the equivalent optax transformations."""

import jax
import numpy as np
import optax
import pytest

from biat_tsc import api
from biat_tsc.methods.optimizer import Optimizer
from tests.helpers import make_tiny_config
from tests.toy import assert_trees_close

PARAMS = {"backbone": {"conv": np.float32([1, -2])}, "head": {"kernel": np.float32([3])}}
CONSTANT_RATE = {"learning_rate": 0.1, "decay_gamma": 0, "weight_decay": 0.2}


def run_three_steps(transformation):
    transformation = optax.with_extra_args_support(transformation)
    params, state = PARAMS, transformation.init(PARAMS)
    for step in range(3):
        gradients = jax.tree.map(lambda x: x**2, params)
        updates, state = transformation.update(gradients, state, params, step=step)
        params = optax.apply_updates(params, updates)
    return params


def make_sgd(learning_rate=0.1):
    return optax.chain(optax.add_decayed_weights(0.2), optax.sgd(learning_rate, 0.9, nesterov=True))


@pytest.mark.parametrize(
    ("fields", "reference"),
    [
        ({}, make_sgd()),
        ({"kind": "adamw"}, optax.adamw(0.1, weight_decay=0.2)),
        ({"clip_norm": 1.0}, optax.chain(optax.clip_by_global_norm(1.0), make_sgd())),
        ({"warmup_steps": 2}, make_sgd(optax.linear_schedule(0.05, 0.1, 1))),
    ],
)
def test_each_field_matches_optax(fields, reference):
    actual = Optimizer(**CONSTANT_RATE, **fields).build_transformation(pretrained_layers={})
    assert_trees_close(run_three_steps(actual), run_three_steps(reference), 1e-6)


def test_pretrained_layers_have_a_lower_learning_rate():
    actual = run_three_steps(
        Optimizer(**CONSTANT_RATE).build_transformation(pretrained_layers={"backbone": {"conv"}})
    )
    assert_trees_close(actual["backbone"], run_three_steps(make_sgd(0.01))["backbone"], 1e-6)
    assert_trees_close(actual["head"], run_three_steps(make_sgd())["head"], 1e-6)


def test_adamw_run_learns_and_resumes(domains_root, tmp_path):
    fields = {"optimizer__kind": "adamw", "optimizer__learning_rate": 0.01}
    fields |= {"optimizer__warmup_steps": 5, "optimizer__clip_norm": 1}
    api.train(make_tiny_config(domains_root, "mme", **fields), tmp_path)
    assert (
        api.train(make_tiny_config(domains_root, "mme", num_steps=60, **fields), tmp_path)[
            "accuracy"
        ]
        > 90
    )
