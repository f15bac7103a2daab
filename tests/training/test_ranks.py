from pathlib import Path

import pytest
import torch

from tests.helpers import LAUNCH, TINY, finish, history, same, start
from tests.training import halves

# Each rank keeps the parameters that it ends with, and the first batch that it saw.
WORKER = """
import os, torch, acatool
from acatool.training.optimiser import WeightOptimiser
from acatool.search.model import ArchitectureParameters

kept, minimise, forward = {}, WeightOptimiser.minimise, ArchitectureParameters.edge_weights
def spy(self, measure, batch):
    kept.setdefault("batch", batch[0])
    kept["weights"] = dict(enumerate(self.weights))
    return minimise(self, measure, batch)
def spy_alpha(self):
    kept["alpha"] = dict(self.named_parameters())
    return forward(self)
WeightOptimiser.minimise, ArchitectureParameters.edge_weights = spy, spy_alpha

for method in ("pc-aca", "darts-v2"):
    found = acatool.run_search(method, **OPTIONS, settings={"nodes": 1})
    torch.save(kept, f"{method}-{os.environ['RANK']}.pt")
for variant, labels in (("nsa", None), ("nsa-id", 12)):
    size = {"batch_size": 16} if labels else {}  # half of it is labelled
    kept.pop("batch")
    acatool.nsa_train(variant=variant, labels=labels, **OPTIONS | size, out=variant)
    torch.save(kept, f"{variant}-{os.environ['RANK']}.pt")
trained = acatool.train(found.genotype, **OPTIONS, accumulate=2)
kept["tested"] = trained.test_images, trained.test_loss
torch.save(kept, f"train-{os.environ['RANK']}.pt")
"""


@pytest.mark.slow
def test_two_ranks_end_with_the_same_parameters(small_data, cli):
    Path("worker.py").write_text(f"OPTIONS = {TINY | {'data': str(small_data)}}\n{WORKER}")
    finish(start(*LAUNCH.split(), "worker.py"))
    for job in ("pc-aca", "darts-v2", "nsa", "nsa-id", "train"):
        first, second = (torch.load(f"{job}-{rank}.pt", weights_only=True) for rank in (0, 1))
        batches = first.pop("batch"), second.pop("batch")
        assert len(batches[0]) == 4
        assert not torch.equal(*batches)
        assert same(first, second)
    assert sorted(path.name for path in Path("runs").iterdir()) == [
        "search-1",
        "search-2",
        "train-1",
    ]
    assert history("runs/train-1")[0]["images"] == 48
    alone = cli("eval runs/train-1 --json").json
    assert first["tested"][0] == 21
    assert abs(first["tested"][1] - alone["loss"]) < 1e-5


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one_process(small_data):
    """Batch norm sees a rank's half of the batch, as it sees a piece under `accumulate`."""
    finish(start(*LAUNCH.split(), "-m", "tests.training.halves", small_data))
    alone, shared = halves.work(small_data, pieces=2), torch.load("ranks.pt", weights_only=True)
    torch.testing.assert_close(shared, alone, atol=1e-4, rtol=1e-3)
    losses = [[epoch["train_loss"] for epoch in history(name)] for name in ("pieces-1", "pieces-2")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
