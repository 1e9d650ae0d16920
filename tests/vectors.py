"""Embeddings of three classes. Tests share one shape, since each new one is compiled anew."""

import numpy as np

SHORT_RUN = {"num_steps": 150, "batch_size": 16, "report": False}


def make_embeddings(seed):
    """Returns the embeddings and labels of a domain whose shift depends on `seed`."""
    rng, labels = np.random.default_rng(seed), np.arange(60) % 3
    x = 3 * np.eye(12)[labels] + rng.normal(0, 0.4, (60, 12)) + rng.normal(0, 0.5, 12)
    return np.float32(x), labels
