"""The estimator keeps scikit-learn's contract."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.utils import estimator_checks
from toys import QUICK, patterns

from capsulate.sklearn import CapsuleClassifier

IMAGES, LABELS = patterns(3, 20)
ROWS = IMAGES.reshape(len(IMAGES), -1)


@pytest.fixture(scope="module")
def fitted():
    return CapsuleClassifier(learning_rate=0.01, **QUICK | {"epochs": 6}).fit(ROWS, LABELS)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_estimators_unfitted,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
        estimator_checks.check_requires_y_none,
        estimator_checks.check_estimators_empty_data_messages,
        estimator_checks.check_classifiers_regression_target,
        estimator_checks.check_supervised_y_no_nan,
        estimator_checks.check_complex_data,
        estimator_checks.check_fit1d,
    ],
)
def test_scikit_learns_checks_that_need_no_images(check):
    check("CapsuleClassifier", CapsuleClassifier(epochs=1))


def test_bytes_and_fractions_get_the_same_answers(fitted):
    assert fitted.score(ROWS, LABELS) > 0.9
    np.testing.assert_array_equal(fitted.predict_proba(ROWS / 255), fitted.predict_proba(ROWS))
    with pytest.raises(ValueError, match="expecting 484 features"):
        fitted.predict(ROWS[:, :400])


def test_real_digits_from_0_to_16_get_their_own_range():
    digits, labels = load_digits(n_class=3, return_X_y=True)
    estimator = CapsuleClassifier(size=22, learning_rate=0.01, **QUICK).fit(digits[::2], labels[::2])
    assert estimator.classifier_.preprocessing.range == (0, 16)
    assert estimator.score(digits[1::2], labels[1::2]) > 0.85


def test_features_come_as_a_frame_if_asked(fitted):
    frame = pickle.loads(pickle.dumps(fitted)).set_output(transform="pandas").transform(ROWS[:2])
    assert isinstance(frame, pd.DataFrame)
    assert frame.columns[0] == "capsuleclassifier0"
    np.testing.assert_array_equal(frame, fitted.transform(ROWS[:2]))


def test_a_pickle_of_the_first_version_still_scales_by_its_range(fitted):
    earlier = pickle.loads(pickle.dumps(fitted))
    earlier._range = (-10.0, 500.0)
    np.testing.assert_array_equal(earlier.predict_proba(ROWS * 2.0 - 10), fitted.predict_proba(ROWS))


def test_a_random_state_draws_the_seed():
    first, same, other = (
        CapsuleClassifier(random_state=np.random.RandomState(seed), **QUICK | {"epochs": 1}).fit(IMAGES, LABELS)
        for seed in (0, 0, 1)
    )
    assert first.history_[0].train_loss == same.history_[0].train_loss != other.history_[0].train_loss


def test_a_misspelt_parameter_and_two_columns_of_classes_are_refused():
    with pytest.raises(ValueError, match="Did you mean epochs"):
        CapsuleClassifier().set_params(epohcs=3)
    with pytest.raises(ValueError, match="1d array"):
        CapsuleClassifier().fit(IMAGES, np.stack([LABELS, LABELS], axis=1))


def test_warnings_are_pythons_and_nothing_is_printed(fitted, capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        clone(fitted).set_params(epochs=1).fit(list(IMAGES), [7, *LABELS[1:]])
    assert any("only one image" in str(warning.message) for warning in caught)
    assert capsys.readouterr() == ("", "")
