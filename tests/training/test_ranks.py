from pathlib import Path

import torch

from tests.helpers import TINY, finish, history, same, start

# Each rank keeps the parameters that it ends with, and the first batch that it saw.
WORKER = """
import os, torch, acatool
from acatool.training.descent import WeightDescent
from acatool.search.architecture import Architecture

kept, minimise, forward = {}, WeightDescent.minimise, Architecture.forward
def spy(self, measure, batch):
    kept.setdefault("batch", batch[0])
    kept["weights"] = dict(enumerate(self.weights))
    return minimise(self, measure, batch)
def spy_alpha(self):
    kept["alpha"] = dict(self.named_parameters())
    return forward(self)
WeightDescent.minimise, Architecture.forward = spy, spy_alpha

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


def test_two_ranks_end_with_the_same_parameters(small_data, cli):
    Path("worker.py").write_text(f"OPTIONS = {TINY | {'data': str(small_data)}}\n{WORKER}")
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    finish(start(*launch.split(), "worker.py"))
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
