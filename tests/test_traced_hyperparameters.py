"""Hyperparameters as arguments of the compiled step, and the gradient metrics that it logs."""

from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest

from biat_tsc import methods
from biat_tsc.methods.baselines.mcc import MCC
from biat_tsc.methods.hyperparameters import (
    PLACEHOLDER,
    merge_hyperparameters,
    split_hyperparameters,
)
from biat_tsc.training.steps import get_step_key, lower_step, train_step
from tests.toy import (
    assert_trees_close,
    initialize_state,
    make_toy_batch,
    make_toy_method,
    run_step,
)

SHARED_OVERRIDES = {"num_steps": 9, "optimizer__learning_rate": 0.03, "optimizer__momentum": 0.5}
METHOD_OVERRIDES = {
    "biat": {"biat__epsilon": 0.01, "biat__evat_weight": 7.0, "optimizer__warmup_steps": 2},
    "tsc_cdan": {"tsc__student_weight": 2.0, "cdan__weight": 0.5, "cdan__ramp_steps": 3},
}


def get_program_text(method):
    state = jax.eval_shape(initialize_state, method, make_toy_batch())
    return lower_step(method, state, make_toy_batch(), np.int32(0)).as_text()


@pytest.mark.parametrize("name", methods.BUILT_IN)
def test_merging_inverts_splitting(name):
    method = make_toy_method("tsc_mme" if name == "tsc" else name)
    template, values = split_hyperparameters(method)
    assert template.optimizer.learning_rate == PLACEHOLDER
    assert merge_hyperparameters(template, iter(values)) == method


@pytest.mark.parametrize("name", METHOD_OVERRIDES)
def test_variants_share_a_template_and_train_with_their_own_values(name):
    method = make_toy_method(name, **SHARED_OVERRIDES, **METHOD_OVERRIDES[name])
    assert split_hyperparameters(method)[0] == split_hyperparameters(make_toy_method(name))[0]

    batch, seed = make_toy_batch(), np.int32(3)
    state = initialize_state(method, batch)._replace(step=np.int32(2))
    expected = jax.device_get(jax.jit(method.update)(state, batch, get_step_key(seed, 2)))
    assert_trees_close(train_step(method, state, batch, seed), expected, 1e-4)


def test_term_with_weight_zero_is_not_compiled():
    full, ablated = (get_program_text(make_toy_method("biat", biat__evat_weight=x)) for x in (1, 0))
    assert "'evat'" in full and "'evat'" not in ablated


def test_plugin_may_branch_on_an_inherited_hyperparameter():
    @dataclass(frozen=True, kw_only=True)
    class Branching(MCC):
        def loss(self, model, batch):
            terms = super().loss(model, batch)
            return terms if self.weight > 0.5 and self.num_steps > 2 else {}

    plugin = Branching(network=make_toy_method("mcc").network, num_steps=4)
    assert "'confusion'" in get_program_text(plugin)


def test_stage_logs_its_gradient_norm_and_whether_it_was_clipped():
    def take_step(clip_norm):
        fields = {"optimizer__clip_norm": clip_norm, "optimizer__weight_decay": 0}
        method = make_toy_method("supervised", **fields)
        state, logs = run_step(method, initialize_state(method, make_toy_batch()), make_toy_batch())
        return float(optax.tree.norm(state.momentum)), logs  # The first momentum is the gradient.

    norm, logs = take_step(1e6)
    assert (logs["gradient_norm"], logs["clipped"]) == (pytest.approx(norm, rel=1e-5), 0)
    clipped_norm, logs = take_step(norm / 2)
    assert (logs["gradient_norm"], logs["clipped"]) == (pytest.approx(norm, rel=1e-5), 1)
    assert clipped_norm == pytest.approx(norm / 2, rel=1e-5)
