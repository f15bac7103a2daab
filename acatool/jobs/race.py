"""A race of two short trainings: a net from scratch against a pretrained backbone."""

from acatool.budget.fitting import architecture_of
from acatool.budget.planning import Training, trial_epochs
from acatool.config.recipe import TrainingRecipe
from acatool.config.time_limit import TimeLimit
from acatool.data.images import evenly
from acatool.training.backbones import FromBackbone
from acatool.training.job import Job
from acatool.training.train import train_briefly

SHARE = 0.05  # of a time limit, for each of the two
VALIDATION_EVERY, MOST_VALIDATED = 5, 1000


def short_accuracy(
    job: Job[TrainingRecipe],
    training: Training,
    limit: TimeLimit | None,
    most_epochs: int,
    start: FromBackbone | None = None,
) -> float:
    """Train a net for its share of the time, and return its accuracy on validation images."""
    images, validation = job.hold_out("race", job.data.train, VALIDATION_EVERY)
    batch, epochs = job.recipe.batch_size, job.recipe.epochs
    if limit:
        affordable = max(int(SHARE * limit.seconds / training.seconds_per_image), batch)
        images = evenly(images, affordable, job.seed)
        epochs = min(max(affordable // len(images), 1), most_epochs)
    else:
        epochs = trial_epochs(len(images), batch, epochs)
    validation = evenly(validation, MOST_VALIDATED, job.seed)
    architecture = architecture_of(training.plan)
    return train_briefly(job, architecture, epochs, images, validation, None, start).accuracy
