import weakref

import torch

from acatool.data.batches import Augmentation, Batches
from acatool.data.stores import resident
from acatool.training.loop import run_epoch


class Counting:
    """Its loss is the step's number, and it notes how many earlier losses are still alive."""

    def __init__(self):
        self.losses, self.alive = [], []

    def schedule(self, position):
        pass

    def __call__(self, batch):
        self.alive.append(sum(loss() is not None for loss in self.losses))
        loss = torch.tensor(float(len(self.losses)))
        self.losses.append(weakref.ref(loss))
        return {"train_loss": loss}


def test_an_epoch_averages_its_steps_figures_and_keeps_none_of_them():
    images = resident(torch.zeros(40, 4, 4, 1, dtype=torch.uint8), torch.zeros(40), 255)
    step, batches = Counting(), Batches(images, 2, Augmentation(), torch.device("cpu"))
    assert run_epoch(step, step, [batches], 0, 0, lambda: None)["train_loss"] == 9.5
    assert max(step.alive) <= 1
