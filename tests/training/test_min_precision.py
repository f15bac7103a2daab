"""--min-precision promises only what held-out images have shown."""

import numpy as np
import pytest
import torch

import acatool
from acatool.evaluation.calibration import calibrate, threshold_for, with_test
from acatool.store.model import Answered, Calibration
from acatool.store.opening import read_model
from tests.helpers import SMALL_CELL, TINY, blobs


def drawn(count, seed):
    """Logits whose softmax is the true chance of each label."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(count, 5, generator=generator)
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def after_a_test(calibration, right, wrong, confidence=0.99):
    answers = torch.arange(right + wrong) < right
    return with_test(calibration, torch.full(answers.shape, confidence), answers)


def test_a_promised_precision_holds_on_new_images():
    calibration = calibrate(*drawn(2000, 0))
    logits, labels = drawn(20_000, 1)
    confidence, predictions = (logits / calibration.temperature).softmax(1).max(1)
    answered = confidence >= threshold_for(calibration, 0.9)
    assert 0.89 < (predictions == labels)[answered].double().mean() < 0.93


def test_the_test_refutes_a_threshold_and_never_moves_it():
    calibration = Calibration(1, [Answered(0.6, 100, 100, 0.97), Answered(0.9, 80, 80, 0.99)])
    assert threshold_for(after_a_test(calibration, 93, 7), 0.95) == 0.6
    assert threshold_for(after_a_test(calibration, 0, 50, confidence=0.5), 0.95) == 0.6
    confidence = torch.tensor([0.7] * 13 + [0.99] * 87)  # a higher threshold would pass
    refuted = with_test(calibration, confidence, confidence > 0.9)
    with pytest.raises(acatool.UserError, match="87 of the 100"):
        threshold_for(refuted, 0.95)
    assert threshold_for(refuted, 0.87) == 0.6


def test_a_precision_that_nothing_has_shown_is_refused():
    few = Calibration(1, [Answered(0.6, 30, 30, 0.99)])
    guessing = calibrate(drawn(300, 0)[0], drawn(300, 1)[1])
    for calibration, cause in ((None, "no calibration"), (few, "60 images"), (guessing, "surest")):
        with pytest.raises(acatool.UserError, match=cause):
            threshold_for(calibration, 0.95)
    assert threshold_for(few, 0.9) == threshold_for(after_a_test(few, 30, 0), 0.95) == 0.6


def test_a_model_carries_the_answers_of_its_test():
    (images, labels), (held, truths) = blobs(48), blobs(60, seed=1)
    splits = {"x_val": held[:30], "y_val": truths[:30], "x_test": held[30:], "y_test": truths[30:]}
    np.savez("data.npz", x_train=images, y_train=labels, **splits)
    model = read_model(acatool.train(SMALL_CELL, **TINY, data="data.npz").folder)
    pixels = torch.tensor(held[30:] / 255).float().permute(0, 3, 1, 2)
    confidence, predictions = model.net(pixels).softmax(1).max(1)
    right, calibration = predictions == torch.tensor(truths[30:]), model.card.calibration
    assert calibration.tested[0][0] > 0
    assert calibration.tested == with_test(calibration, confidence, right).tested
