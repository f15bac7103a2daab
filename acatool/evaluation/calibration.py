"""Temperature scaling, and the probability below which a model should not answer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from acatool.console import say
from acatool.errors import UserError
from acatool.store.model import Answered, Calibration

TEMPERATURES = (0.05, 20.0)  # the least and the most
HALVINGS = 30  # of that range
ROWS = 24  # that a model keeps of its held-out images' answers
SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)  # of the images, that `eval` shows
SIGNIFICANT = 1.645  # standard deviations: chance falls so far short once in twenty tests
EXPECTED_MISTAKES = 3  # with fewer images than hold so many, a precision has not been seen


@dataclass(frozen=True)
class Coverage:
    """The accuracy on the images that the net is surest of."""

    threshold: float
    share: float  # of the images, whose top probability is at least that
    accuracy: float  # on those


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the T at which the mean top probability of logits / T equals their accuracy.

    The T of the least cross-entropy (Guo et al., 2017) leaves a net that was trained on smoothed
    labels too sure. An image that is half right is added, or all being right would drive T to 0.
    """
    accuracy = (int((logits.argmax(1) == labels).sum()) + 0.5) / (len(labels) + 1)
    low, high = TEMPERATURES
    for _ in range(HALVINGS):
        temperature = math.sqrt(low * high)
        confidence = (logits.double() / temperature).softmax(1).amax(1).mean()
        low, high = (temperature, high) if confidence > accuracy else (low, temperature)
    return temperature


def _answered(confidence: Tensor, right: Tensor, shares: Iterable[float]) -> list[Answered]:
    """Count the answers and the right ones among each share of the surest images."""
    surest_first = confidence.sort(descending=True).values
    counts = (max(round(share * len(confidence)), 1) for share in shares)
    rows = []
    for threshold in sorted({float(surest_first[count - 1]) for count in counts}):
        own = confidence >= threshold
        mean = round(float(confidence[own].mean()), 4)
        rows.append(Answered(threshold, int(own.sum()), int(right[own].sum()), mean))
    return rows


def coverage(confidence: Tensor, right: Tensor) -> list[Coverage]:
    """Return the accuracy on the surest 100%, 90% and so on of the images."""
    rows = _answered(confidence, right, SHARES)
    return [Coverage(least, images / len(right), hits / images) for least, images, hits, _ in rows]


def calibrate(logits: Tensor, labels: Tensor) -> Calibration:
    """Fit a temperature to held-out images' N×K logits, and tabulate how often they are right."""
    temperature = fit_temperature(logits, labels)
    confidence, predictions = (logits.double() / temperature).softmax(1).max(1)
    rows = _answered(confidence, predictions == labels, (1 - row / ROWS for row in range(ROWS)))
    rounded = [row._replace(threshold=round(row.threshold, 4)) for row in rows]
    return Calibration(round(temperature, 6), rounded)


def with_test(calibration: Calibration, confidence: Tensor, right: Tensor) -> Calibration:
    """Add how the run's own test fared at each threshold, which can only refute a precision."""
    answered = (right[confidence >= row.threshold] for row in calibration.answered)
    return replace(calibration, tested=[(len(own), int(own.sum())) for own in answered])


def _cannot_promise(precision: float, cause: str) -> UserError:
    return UserError(
        f"this model cannot promise --min-precision {precision:g}: {cause}. Ask for a lower "
        "precision, or train on more images, like those that it will meet."
    )


def threshold_for(calibration: Calibration | None, precision: float) -> float:
    """Return the least top probability from which the answers have this precision, or refuse.

    Both the held-out accuracy and the mean probability, which is less noisy, must reach it. The
    run's own test never moves that threshold, but refutes it by falling clearly short there.
    """
    if calibration is None:
        raise UserError(
            "this model has no calibration, so no image stands behind --min-precision. Leave that "
            "out, or use a model from `acatool train --set calibrate=on`, with a few hundred "
            "training images or with a val and a test split."
        )
    rows = calibration.answered
    reaching = (row for row in rows if min(row.right / row.images, row.probability) >= precision)
    row = next(reaching, None)
    if row is None:
        cause = f"even its surest answers fell short of it on {rows[0].images:,} calibration images"
        raise _cannot_promise(precision, cause)
    evidence = f"{row.right:,} of the {row.images:,} answered calibration images were right"
    tested, right = calibration.tested[rows.index(row)] if calibration.tested else (0, 0)
    if tested:
        evidence += f", and {right:,} of the {tested:,} in its own test ({right / tested:.1%})"
    noise = math.sqrt(tested * precision * (1 - precision))
    if right < tested * precision - SIGNIFICANT * noise:
        raise _cannot_promise(precision, f"its test fell short. At the threshold, {evidence}")
    needed = math.ceil(round(EXPECTED_MISTAKES / (1 - precision), 6))
    if row.images + tested < needed:
        cause = f"it takes {needed:,} images to show that. At the threshold, {evidence}"
        raise _cannot_promise(precision, cause)
    say(f"Answering from a probability of {row.threshold:.3f} up: {evidence}.")
    return row.threshold
