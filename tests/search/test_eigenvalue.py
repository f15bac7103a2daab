import pytest
import torch
import torch.nn.functional as F

import acatool
from acatool.search import progressive
from acatool.search.eigenvalue import dominant_eigenvalue, epoch_to_return_to
from tests import plain
from tests.helpers import history, same, state_of


@pytest.mark.parametrize("method", ["darts", "aca"])
def test_it_is_that_of_the_plain_nets_exact_hessian(method, tiny):
    settings = {"nodes": 1, "space": "skip_connect,max_pool_3x3,sep_conv_3x3", "partial": 2}
    searched = acatool.load_search(acatool.run_search(method, **tiny, settings=settings).folder)
    net, plan = searched.net, searched.net.plan
    twin = plain.supernet(plan.shape, plan.space, plan.settings).double()
    for ours, parts in plain.supernet_pairs(net, twin):
        for part, values in zip(parts, ours.chunk(len(parts)), strict=True):
            part.data.copy_(values)
    images, labels = torch.rand(6, 3, 8, 8), torch.arange(6) % 3

    def loss(alpha):
        return F.cross_entropy(
            twin(((images - net.mean) / net.std).double(), alpha, None, 0.5), labels
        )

    hessian = torch.autograd.functional.hessian(loss, searched.alpha.detach().double())
    exact = torch.linalg.eigvalsh(hessian.view(12, 12))[-1].item() + 1e-3
    assert dominant_eigenvalue(searched._model, (images, labels)) == pytest.approx(exact, rel=1e-3)


def test_the_rule_in_the_papers_epochs():
    """Counted from 0: from epoch 22, m(e) / m(e − 8) > 1.3 returns to epoch e − 12."""

    def first_stop(values):
        records = []
        for epoch in range(50):
            measured = {} if epoch % 2 else {"eigenvalue": values(epoch)}
            records.append({"epoch": epoch + 1, "stage": 1, **measured})
            if earlier := epoch_to_return_to(records):
                return epoch, earlier - 1
        return None

    assert first_stop(lambda epoch: 1.1**epoch) == (22, 10)
    assert first_stop(lambda epoch: 1 if epoch < 30 else 2) == (32, 20)
    assert first_stop(lambda epoch: 1.03**epoch) is None  # 1.27 in eight epochs


@pytest.mark.slow
def test_a_search_stops_and_goes_back(tiny, monkeypatch):
    values = iter(range(1, 100))
    monkeypatch.setattr(progressive, "dominant_eigenvalue", lambda *_: float(next(values)))
    settings = {"nodes": 1, "space": "s2", "eigenvalue_every": 1, "eigenvalue_stop": True}
    options = tiny | {"epochs": 20, "limit": 6, "settings": settings, "out": "run", "resume": True}
    for _ in range(2):
        assert acatool.run_search("darts", **options).genotype == acatool.load("run", pick=6)
        assert len(history("run")) == 12
    assert "genotype of epoch 6" in acatool.report("run").read_text()


@pytest.mark.slow
def test_measuring_changes_nothing(tiny):
    plain_run, measured = (
        acatool.run_search("gdas", **tiny, settings={"nodes": 1, "eigenvalue_every": every}).folder
        for every in (0, 1)
    )
    assert same(state_of(plain_run), state_of(measured))
    assert all(each["eigenvalue"] > 0 for each in history(measured))
