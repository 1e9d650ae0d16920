"""The scikit-learn estimator: the manual's example, skada's conventions, and sklearn's checks."""

import io
import pickle

import numpy as np
import skada
import sklearn
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

from biat_tsc.estimator import AdaptiveClassifier
from tests.helpers import read_code_blocks
from tests.released import DIRECTORY
from tests.vectors import SHORT_RUN, make_embeddings

(SOURCE, LABELS), (TARGET, TARGET_LABELS) = make_embeddings(0), make_embeddings(1)
X, Y, DOMAINS = np.vstack([SOURCE, TARGET]), np.r_[LABELS, TARGET_LABELS], np.repeat([1, -2], 60)
MASKED = np.where(DOMAINS < 0, -1, Y)
# Most checks have data of a new shape, and a linear student compiles fastest.
LINEAR_RUN = SHORT_RUN | {"model.bottleneck": 0, "optimizer.learning_rate": 0.1}
EXPECTED_FAILURES = {"check_classifiers_classes": "It uses -1 as a class, which here is the mask."}


def test_manual_example_labels_the_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("studio.npz", embeddings=SOURCE, labels=LABELS)
    np.savez("field.npz", embeddings=TARGET)
    [(_, code)] = read_code_blocks("scikit-learn")
    exec(code.replace("Classifier()", f"Classifier(config={SHORT_RUN})"), scope := {})
    assert np.mean(scope["labels"] == TARGET_LABELS) > 0.95
    assert sorted(file.name for file in tmp_path.iterdir()) == ["field.npz", "studio.npz"]


def test_target_labels_are_used_only_if_unmasked():
    model = AdaptiveClassifier(config=SHORT_RUN).fit(X, MASKED)
    expected, wrong_labels = model.predict_proba(TARGET), np.r_[LABELS, (TARGET_LABELS + 1) % 3]
    assert model.results_["method"] == "committee" and model.results_["accuracy"] is None
    for equivalent in (
        pickle.loads(pickle.dumps(model)),
        clone(model).fit(X, wrong_labels, DOMAINS),
    ):
        np.testing.assert_array_equal(equivalent.predict_proba(TARGET), expected)

    names = np.array(["c", "b", "a", -1], object)
    model.set_params(mask_target_labels=False)
    model.fit(X, names[np.r_[wrong_labels[:61], MASKED[61:]]], DOMAINS)
    assert list(model.predict(TARGET[:2])) == list(names[[wrong_labels[60], TARGET_LABELS[1]]])


def test_estimator_works_in_a_skada_pipeline_with_several_sources():
    domains = np.where(DOMAINS < 0, -1, 1 + (np.arange(120) // 3 % 2) * (Y > 0))
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = skada.make_da_pipeline(
            skada.CORALAdapter(), AdaptiveClassifier(config=SHORT_RUN)
        )
        pipeline.fit(X, Y.copy(), sample_domain=domains)
        assert pipeline.score(TARGET, TARGET_LABELS, sample_domain=domains[60:]) > 0.9
    sources = pipeline[-1].get_estimator().results_["sources"]
    assert sources == [{"images": 40, "lacks": []}, {"images": 20, "lacks": ["0"]}]


class ModuleRecorder(pickle.Unpickler):
    """Records the modules that a pickle names."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        return super().find_class(module, name)


def test_released_pickle_predicts_as_stored_and_a_new_one_names_no_internal_module():
    stored = pickle.loads((DIRECTORY / "edba30f_estimator.pickle").read_bytes())
    model, inputs, expected = (stored[key] for key in ("estimator", "inputs", "probabilities"))
    np.testing.assert_allclose(model.predict_proba(inputs), expected, atol=1e-5)
    np.testing.assert_array_equal(model.predict(inputs), model.classes_[expected.argmax(1)])

    for estimator, x in (
        (model, inputs),
        (AdaptiveClassifier(config=SHORT_RUN).fit(X, MASKED), TARGET),
    ):
        recorder = ModuleRecorder(pickle.dumps(estimator))
        np.testing.assert_array_equal(recorder.load().predict_proba(x), estimator.predict_proba(x))
        assert {name for name in recorder.modules if "biat_tsc" in name} == {"biat_tsc.estimator"}


@parametrize_with_checks(
    [AdaptiveClassifier(config=LINEAR_RUN)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
    xfail_strict=True,
)
def test_scikit_learn_checks_pass(estimator, check):
    check(estimator)
