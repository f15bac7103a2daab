"""The learning rate over a run. Each schedule is stretched to the run's length."""

import math

from acatool.config.recipe import Recipe

PUBLISHED_EPOCHS = 250  # the ImageNet schedules' own length
LINEAR_TAIL = 5  # of those, the last ones fall more gently
EXPONENTIAL_DECAY = 0.97  # in each of those
STEP_DECAY = 0.2
TRAPEZOID_SLOPE = 0.6  # the rate holds, and falls to the final one over this last share of the run


def _linear(position: float, epochs: int) -> float:
    tail = epochs * LINEAR_TAIL / PUBLISHED_EPOCHS
    left = epochs - position
    if left > tail:
        return (left - tail) / (epochs - tail)
    return left / max(tail, 1) / (epochs - tail)


def _remaining(recipe: Recipe, position: float) -> float:
    """The share of the way from the final rate to the first."""
    done = position / recipe.epochs
    if recipe.schedule == "linear":
        return _linear(position, recipe.epochs)
    if recipe.schedule == "exponential":
        return float(EXPONENTIAL_DECAY ** (PUBLISHED_EPOCHS * done))
    if recipe.schedule == "trapezoid":
        return min((1 - done) / TRAPEZOID_SLOPE, 1)
    if recipe.schedule == "steps":
        passed = sum(done >= milestone for milestone in recipe.milestones)
        return STEP_DECAY**passed
    return (1 + math.cos(math.pi * done)) / 2


def learning_rate_at(recipe: Recipe, position: float) -> float:
    """`position` epochs into the run."""
    if recipe.schedule_every == "epoch":
        position = math.floor(position)
        if position < recipe.warmup_epochs:
            return recipe.learning_rate * min((position + 1) / recipe.warmup_epochs, 1)
    warmed = position / recipe.warmup_epochs if position < recipe.warmup_epochs else 1
    span = recipe.learning_rate - recipe.final_learning_rate
    return warmed * (recipe.final_learning_rate + span * _remaining(recipe, position))
