"""A race of two short trainings: a net from scratch against a pretrained backbone."""

from collections.abc import Callable

from acatool.budget.backbones import scratch_wins
from acatool.budget.fitting import Net, architecture_of
from acatool.budget.planning import Training, trial_epochs
from acatool.config.options import Options
from acatool.config.time_limit import MOST_EPOCHS, TimeLimit
from acatool.console import say
from acatool.data.images import Images, evenly, held_one_in
from acatool.jobs.backbones import Pick, is_long
from acatool.jobs.inputs import Inputs
from acatool.jobs.shaping import for_net, limit_of
from acatool.jobs.stages import most_epochs, training_job
from acatool.training.backbones import FromBackbone
from acatool.training.train import train_briefly

SHARE = 0.04  # of a time limit, for each of the two
VALIDATION_EVERY, MOST_VALIDATED = 5, 1000


def _short_accuracy(
    options: Options, inputs: Inputs, training: Training, start: FromBackbone | None
) -> float:
    """Train a net for its share of the time, and return its accuracy on validation images."""
    job, limit = training_job(for_net(options, training.plan), inputs, start), limit_of(options)
    images, validation = job.hold_out("race", job.data.train, VALIDATION_EVERY)
    epochs = trial_epochs(len(images), job.recipe.batch_size, job.recipe.epochs)
    if limit:
        affordable = int(SHARE * limit.seconds / training.seconds_per_image)
        images = evenly(images, max(affordable, job.recipe.batch_size), job.seed)
        epochs = min(max(affordable // len(images), 1), most_epochs(options) or MOST_EPOCHS)
    job = training_job(for_net(options, training.plan), inputs, start, epochs)
    architecture, few = architecture_of(training.plan), evenly(validation, MOST_VALIDATED, job.seed)
    return train_briefly(job, architecture, epochs, images, few, None, start).accuracy


def needs_race(images: Images, backbone: Pick, limit: TimeLimit | None) -> bool:
    """Tell whether a net from scratch might win, and whether any images can be spared to see."""
    may_win = is_long(limit) or not backbone.beats_random
    return may_win and bool(held_one_in(images, VALIDATION_EVERY, 0).any())


def race(
    options: Options, scratch: Training, backbone: Pick, inputs_for: Callable[[Net], Inputs]
) -> tuple[bool, str]:
    """Train both nets briefly. Return whether the one from scratch wins, and a sentence on that."""
    say("Racing the best backbone against a net from scratch.")
    new, tuned = (
        _short_accuracy(options, inputs_for(training.plan), training, start)
        for training, start in ((scratch, None), (backbone.training, backbone.start))
    )
    said = f"In short trainings, a net from scratch scored {new:.1%} and a backbone {tuned:.1%}."
    return scratch_wins(new, tuned), said
