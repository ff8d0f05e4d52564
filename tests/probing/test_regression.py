"""The probe's parts, against scikit-learn and against the models themselves."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional

from ddp_suite import models
from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.feature_store import Features, FeatureStore
from ddp_suite.models.heads import LinearHead, NoLinearHead, trial_features
from ddp_suite.probing import regression
from ddp_suite.probing.regression import Regression
from ddp_suite.probing.threads import Threads, own_threads

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.choice(3, 1300, p=[0.7, 0.2, 0.1])
VALUES = (
    (RANDOM.normal(size=(3, 12))[LABELS] + RANDOM.normal(size=(1300, 12)) * 2) * np.arange(12) + 30
).astype("f4")
STANDARDISED = (VALUES - VALUES.mean(0)) / np.sqrt(VALUES.var(0) + VALUES.var(0).mean())


def stored(values):
    store = FeatureStore(values.shape[1])
    store.add(identities := np.arange(len(values), dtype=np.uint64), values)
    return Features(store, store.rows(identities))


def solved(labels=LABELS, loss=functional.cross_entropy, threads=None, **more):
    like = LinearHead(torch.zeros(3, 12), torch.zeros(3))
    found = Regression(stored(VALUES), labels, like, loss, threads or Threads(), lambda: None, **more).solve(
        1e-3
    )
    assert found.has_converged
    return found.head(torch.from_numpy(VALUES))


def theirs(labels, **more):
    solver = LogisticRegression(C=1 / (1e-3 * len(labels)), tol=1e-8, max_iter=2000, **more)
    return solver.fit(STANDARDISED.astype(float), labels).predict_proba(STANDARDISED.astype(float))


@pytest.mark.parametrize("is_balanced", [False, True])
def test_the_head_is_scikit_learns(is_balanced):
    expected = theirs(LABELS, class_weight="balanced" if is_balanced else None)
    np.testing.assert_allclose(solved(is_balanced=is_balanced).softmax(1), expected, atol=2e-3)


def test_each_of_several_labels_gets_scikit_learns_head():
    tags = np.stack([LABELS == 0, LABELS > 0, VALUES[:, 5] + RANDOM.normal(size=1300) * 9 > 35], 1).astype(
        np.uint8
    )
    logits = solved(
        tags, lambda own, true: 3 * functional.binary_cross_entropy_with_logits(own, true.float())
    )
    np.testing.assert_allclose(
        logits.sigmoid(), np.stack([theirs(own)[:, 1] for own in tags.T], 1), atol=2e-3
    )


def test_neither_threads_nor_reading_the_features_in_every_pass_change_a_bit(monkeypatch):
    expected = solved()
    monkeypatch.setattr(regression, "_MOST_RESIDENT_BYTES", 0)
    torch.set_num_threads(3)
    try:
        with own_threads(Runtime()) as threads:
            assert torch.equal(solved(threads=threads), expected)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_features_that_a_crash_has_spoilt_count_as_missing(tmp_path):
    def opened():
        return FeatureStore(12, (tmp_path / "features").open("a+b", buffering=0))

    identities = np.array([50, 10, 40, 20, 30], np.uint64)
    opened().add(identities, VALUES[:5])
    content = bytearray((tmp_path / "features").read_bytes())
    content[64:128] = bytes(64)  # A record is 64 bytes.
    content[150] ^= 1
    (tmp_path / "features").write_bytes(content[:-7])
    store = opened()
    assert store.rows(identities).tolist() == [0, -1, -1, 3, -1]
    opened().add(identities[[1, 2, 4]], VALUES[[1, 2, 4]])  # As another job would.
    assert np.array_equal(store.read(store.rows(identities)), VALUES[:5])


@pytest.mark.parametrize(
    "name", ["test_vit", "deit_tiny_distilled_patch16_224", "test_efficientnet", "vovnet39a"]
)
def test_a_head_that_is_put_into_a_model_gives_its_logits(name):
    pytest.importorskip("timm")
    model = models.timm(name, num_classes=3, image_size=32).eval()
    images = torch.randn(2, 3, 32, 32)
    features = trial_features(model, images, 3)
    head = LinearHead(torch.randn(3, features.shape[1]), torch.randn(3))
    head.put_into(model)
    torch.testing.assert_close(model(images), head(features), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([nn.Flatten(), nn.Linear(48, 3), nn.BatchNorm1d(3)], "not a linear one"),
        ([nn.Flatten(), nn.Linear(48, 3), nn.Tanh()], "not what its last layer gives"),
        ([nn.Conv2d(3, 3, 1), nn.AdaptiveMaxPool2d(1), nn.Flatten()], "not given one vector"),
    ],
)
def test_a_model_that_does_not_end_in_a_linear_head_is_found_out(layers, reason):
    with pytest.raises(NoLinearHead, match=reason):
        trial_features(nn.Sequential(*layers), torch.randn(2, 3, 4, 4), 3)
