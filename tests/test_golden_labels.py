"""The committee's and NTSC's pseudo-labels on seeded problems match golden_labels.npz.

After an intended change of either algorithm, rewrite that file:

    python -m tests.test_golden_labels
"""

from pathlib import Path

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from biat_tsc.labelers.base import VLMSubset
from tests import test_committee, test_ntsc

GOLDEN_PATH = Path(__file__).with_name("golden_labels.npz")
CASES = ("committee", "committee_with_vlm", "ntsc")
# Rounding differs between CPUs, and may swap two neighbors or one sample's label. So the mean
# absolute difference is compared, in which one of 300 labels counts for 0.0033.
FLOAT_TOLERANCE, LABEL_TOLERANCE = 5e-4, 0.007


def infer_labels(case):
    """Returns the case's arrays, by their keys in the golden file."""
    if case == "ntsc":
        survey, _ = test_ntsc.make_survey(0, test_committee.LONG_TAIL)
        return flatten_dict({case: test_ntsc.run_competition(survey)._asdict()}, sep="/")
    # The subset is fixed, since a near tie in its selection would change the VLM's inputs.
    subset = VLMSubset(np.arange(40), np.arange(0), np.arange(160))
    class_prior = np.r_[test_committee.LONG_TAIL, 0.2]
    inputs, _ = test_committee.make_inputs(0, class_prior, noise=(0.2, 0.2), subset=subset)
    inputs = inputs._replace(vlm=None) if case == "committee" else inputs
    return flatten_dict({case: test_committee.LABELER.infer_labels(inputs).to_arrays()}, sep="/")


@pytest.mark.parametrize("case", CASES)
def test_pseudo_labels_match_the_golden_file(case):
    actual = infer_labels(case)
    with np.load(GOLDEN_PATH) as golden:
        expected = {key: golden[key] for key in golden if key.startswith(f"{case}/")}

    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        assert np.shape(actual[key]) == array.shape, key
        if array.dtype.kind != "f":
            assert np.mean(np.asarray(actual[key]) != array) < LABEL_TOLERANCE, key
        else:  # A scalar is a fraction of the labels.
            tolerance = FLOAT_TOLERANCE if array.ndim else LABEL_TOLERANCE
            assert np.abs(np.asarray(actual[key]) - array).mean() < tolerance, key


if __name__ == "__main__":
    np.savez_compressed(GOLDEN_PATH, **{k: x for c in CASES for k, x in infer_labels(c).items()})
