"""Whatever is done to a built net, it computes what the plain twin does after the same."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import acatool
from tests import plain
from tests.helpers import cell
from tests.twins import require_kernel

GENOTYPE = acatool.Genotype(
    cell("s3:0:.5 d3:1:.3"), cell("id:0:.4 s5:1:.4; d5:0:.5 avg_pool_3x3:2:.5")
)


@pytest.fixture
def twins():
    """In training mode and in float64, with the same weights."""
    ours = acatool.build(GENOTYPE, channels=4, cells=3, classes=3, input="3x8x8").double()
    theirs = plain.target(ours.plan.shape, GENOTYPE).double()
    with torch.no_grad():
        for weight, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            weight.copy_(other.add_(0.1 * torch.randn_like(other)))
    return ours, theirs


@pytest.fixture
def images():
    return torch.rand(4, 3, 8, 8, dtype=torch.float64)


def all_of(net, kind):
    return [module for module in net.modules() if isinstance(module, kind)]


def first_edge(net):
    """A sep_conv_3x3: ReLU, depthwise, pointwise and batch norm, twice."""
    return net.cells[0].nodes[0][0].op


def outcome(net, images, run=None):
    logits = net(images) if run is None else run(images)
    learnt = [weight for weight in net.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(logits.sin().sum(), learnt, materialize_grads=True)
    statistics = [buffer for name, buffer in net.named_buffers() if name not in ("mean", "std")]
    return [logits, *gradients, *statistics]


def set_on_all(kind, **values):
    def change(net):
        for module in all_of(net, kind):
            for name, value in values.items():
                setattr(module, name, value)

    return change


def replace_child(index, make):
    return lambda net: first_edge(net).__setitem__(index, make().double())


def set_on_child(index, **values):
    return lambda net: set_on_all(nn.Module, **copy.deepcopy(values))(first_edge(net)[index])


def hook_all(kind, register, hook):
    return lambda net: [getattr(module, register)(hook) for module in all_of(net, kind)]


BIAS = nn.Parameter(torch.ones(4, dtype=torch.float64))
CHANGES = {
    "nothing": lambda net: None,
    "frozen batch norms": lambda net: [norm.eval() for norm in all_of(net, nn.BatchNorm2d)],
    "one frozen batch norm": lambda net: first_edge(net)[3].eval(),
    "frozen weights": lambda net: net.cells[0].requires_grad_(False),
    "another eps": set_on_all(nn.BatchNorm2d, eps=0.1),
    "a plain average": set_on_all(nn.BatchNorm2d, momentum=None),
    "no tracking": set_on_all(nn.BatchNorm2d, track_running_stats=False),
    "no statistics": torch.func.replace_all_batch_norm_modules_,
    "another activation": replace_child(0, nn.GELU),
    "another convolution": replace_child(1, lambda: nn.Conv2d(4, 4, 3, padding=1)),
    "group norm": replace_child(3, lambda: nn.GroupNorm(2, 4)),
    "an added child": lambda net: first_edge(net).append(nn.Tanh()),
    "a removed child": lambda net: first_edge(net).pop(4),
    "a depthwise bias": set_on_child(1, bias=BIAS),
    "a pointwise bias": set_on_child(2, bias=BIAS),
    "reflected padding": set_on_child(1, padding_mode="reflect"),
    "a wider dilation": set_on_child(1, dilation=(3, 3), padding=(3, 3)),
    "a patched forward": set_on_child(0, forward=torch.tanh),
    "weight norm": lambda net: parametrizations.weight_norm(first_edge(net)[1]),
    "pruning": lambda net: prune.l1_unstructured(first_edge(net)[2], "weight", 0.5),
    "forward hooks": hook_all(nn.Conv2d, "register_forward_hook", lambda _, x, y: y.tanh()),
    "pre-hooks": hook_all(nn.BatchNorm2d, "register_forward_pre_hook", lambda _, x: x[0].sin()),
    "backward hooks": hook_all(
        nn.BatchNorm2d, "register_full_backward_hook", lambda _, inner, outer: (2 * inner[0],)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_net(change, twins, images):
    for net in twins:
        torch.manual_seed(1)
        CHANGES[change](net)
    torch.testing.assert_close(*(outcome(net, images) for net in twins))


def test_a_global_hook_sees_every_convolution(twins, images):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        twins[0](images)
    assert set(all_of(twins[0], nn.Conv2d)) <= set(seen)


def second_derivatives(net, images):
    weights = list(net.parameters())
    slopes = torch.autograd.grad(net(images).sin().sum(), weights, create_graph=True)
    return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), weights)


def by_torch_func(net, images):
    torch.func.replace_all_batch_norm_modules_(net)
    gradient = torch.func.grad(lambda x: net(x).sin().sum())
    return torch.func.vmap(gradient)(images.view(2, 2, 3, 8, 8))


def forward_mode(net, images):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(images, images.sin()))).tangent


def flops(net, images):
    with FlopCounterMode(display=False) as counter:
        net(images)
    return counter.get_total_flops()


def reloaded(net):
    file = io.BytesIO()
    torch.save(net, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


USES = {
    "second derivatives": second_derivatives,
    "torch.func": by_torch_func,
    "forward mode": forward_mode,
    "a batched jacobian": lambda net, x: torch.autograd.functional.jacobian(net, x, vectorize=True),
    "checkpointing": lambda net, x: outcome(
        net, x, lambda x: checkpoint(net, x, use_reentrant=False)
    ),
    "a slice": lambda net, x: first_edge(net)[:4](x.repeat(1, 2, 1, 1)[:, :4]),
    "a copy": lambda net, x: outcome(copy.deepcopy(net), x),
    "a pickle": lambda net, x: outcome(reloaded(net), x),
    "counting flops": flops,
}


@pytest.mark.parametrize("use", USES)
def test_a_use(use, twins, images):
    torch.testing.assert_close(*(USES[use](net, images) for net in twins))


TRACERS = {
    "compile": lambda net, _: torch.compile(net, fullgraph=True, backend="aot_eager"),
    "export": lambda net, images: torch.export.export(net, (images,)).module(),
}


@pytest.mark.slow
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_net(tracer, twins, images):
    ours, theirs = twins
    traced = TRACERS[tracer](ours, images)
    torch.testing.assert_close(outcome(ours, images, traced), outcome(theirs, images))


def test_one_value_in_a_channel_is_refused_as_torch_refuses_it(twins):
    with pytest.raises(ValueError, match="more than 1 value"):
        first_edge(twins[0])(torch.rand(1, 4, 1, 1, dtype=torch.float64))


def test_an_untouched_net_runs_on_the_kernel(twins, images, monkeypatch):
    require_kernel()
    calls = []  # only the operator leaves a batch norm's statistics to be updated
    monkeypatch.setattr(
        "acatool.nets.cells.relu_conv_bn._update_statistics", lambda *_, **__: calls.append(1)
    )
    twins[0](images)
    assert len(calls) == len(all_of(twins[0], nn.BatchNorm2d))
