"""Random numbers that repeat, and that leave the caller's alone."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch


def forked_random(device: torch.device) -> AbstractContextManager[None]:
    """Restore the random state of the CPU and of `device` after the block."""
    forked: AbstractContextManager[None]
    forked = torch.random.fork_rng([device.index] if device.type == "cuda" else [])
    return forked


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Give the block its own random numbers, and leave the caller's as they were."""
    seed = int(np.random.SeedSequence(len(keys), spawn_key=keys).generate_state(1)[0])
    with forked_random(device):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
