"""Where CUDA and its libraries differ from the CPU, as far as a machine without them can check."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import acatool
from acatool import ranks
from acatool.data import originals
from acatool.deploy import runtime
from acatool.devices import choose_device
from acatool.genotype.spaces import make_space
from acatool.kernels.backends import full_precision
from acatool.nets.cells import layers
from acatool.nets.cells.supernet import (
    MixWeights,
    SuperNet,
    call_with_cast_weights,
    shuffled,
)
from acatool.plan.network import MixedOpSettings, plan_supernet
from acatool.plan.shape import make_shape
from tests import standin
from tests.helpers import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(2, 5, 7, 8), (2, 1, 4, 4), (3, 4, 1, 1)])
def test_average_pooling_has_the_cpus_gradients(size, stride, device):
    x = torch.randn(size, dtype=torch.float64, requires_grad=True)
    expected = F.avg_pool2d(x, 3, stride, 1, count_include_pad=False)
    pool, pull = layers.AveragePool(stride), torch.randn_like(expected)
    for way in (pool, pool.padded_by_hand):
        found = way(x.to(device).contiguous(memory_format=torch.channels_last)).cpu()
        torch.testing.assert_close(found, expected)
        gradients = (torch.autograd.grad(y, x, pull, retain_graph=True) for y in (found, expected))
        torch.testing.assert_close(*gradients)


def test_an_old_torch_never_pads_a_pool_on_cuda(monkeypatch):
    class OnCuda(torch.Tensor):
        is_cuda = True

    paddings, pool = [], F.avg_pool2d

    def spy(x, kernel, stride, padding=0, *rest, **options):
        paddings.append(padding)
        return pool(x, kernel, stride, padding, *rest, **options)

    monkeypatch.setattr(F, "avg_pool2d", spy)
    monkeypatch.setattr(layers, "PADDED_POOL_IS_WRONG_ON_CUDA", True)
    layers.AveragePool(1)(torch.rand(2, 3, 4, 4).as_subclass(OnCuda))
    assert set(paddings) == {0}


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_the_shuffle_stays_channels_last(device):
    x = torch.rand(2, 8, 3, 5).contiguous(memory_format=torch.channels_last)
    assert shuffled(x.to(device).chunk(4, 1)).is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(shuffled(x.chunk(4, 1)), F.channel_shuffle(x, 4))


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("sparse", [False, True])
def test_weights_that_are_cast_at_once_are_as_autocast_casts_them(sparse, real, monkeypatch):
    shape, settings = make_shape({"channels": 4, "cells": 3}), MixedOpSettings(sparse=sparse)
    plan = plan_supernet(shape, make_space("sep_conv_3x3,conv_3x3", 1), settings)
    seen, convolve, outcomes = [], F.conv2d, []
    monkeypatch.setattr(
        F,
        "conv2d",
        lambda *given, **named: seen.append(given[1].dtype) or convolve(*given, **named),
    )
    with nullcontext() if real else standin.install(monkeypatch):
        net, images = SuperNet(plan).to("cuda"), torch.rand(4, 3, 8, 8, device="cuda")
        strengths = torch.tensor([1.0, 0], device="cuda").expand(2, 2, 2)
        weights = MixWeights(strengths, None, torch.ones((), device="cuda"))
        for call in (SuperNet.__call__, call_with_cast_weights):
            seen.clear()
            with torch.autocast("cuda", torch.bfloat16):
                logits = call(net, images, weights)
            found = torch.autograd.grad(logits.sum(), list(net.parameters()), allow_unused=True)
            outcomes.append([each if each is None else each.cpu() for each in (logits, *found)])
    assert set(seen) == {torch.bfloat16}
    assert any(each is None for each in outcomes[1]) == sparse
    torch.testing.assert_close(*outcomes, atol=0.05 * real, rtol=0)  # cuDNN's sums have no order


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("changed", ["strengths", "edge_weights"])
def test_autocast_tells_apart_weights_that_bfloat16_cannot(changed, device):
    shape, space = (
        make_shape({"channels": 4, "cells": 3}),
        make_space("skip_connect,max_pool_3x3", 1),
    )
    net = SuperNet(plan_supernet(shape, space, MixedOpSettings(partial=2))).to(device)
    state = torch.randn(8, 12, 16, 16, device=device)
    weights = MixWeights(
        *(torch.full(size, 0.25, device=device) for size in [(2, 2, 2), (2, 2), ()])
    )
    nearly = getattr(weights, changed) + 5e-4
    assert (nearly.bfloat16() == 0.25).all()
    with torch.autocast(device, torch.bfloat16):
        outputs = [
            net.cells[0](state, state, w, net._mixes(w)[net.cells[0]])
            for w in (weights, weights._replace(**{changed: nearly}))
        ]
    assert outputs[0].dtype == torch.bfloat16
    assert not torch.equal(*outputs)


def test_full_precision_works_beside_torchs_newer_settings(monkeypatch):
    convolutions = torch.backends.cudnn.conv
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    before = convolutions.fp32_precision
    with full_precision():
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == before == "tf32"


@pytest.fixture
def two_gpus(monkeypatch):
    """Notes which one is made the current one."""
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a made-up GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "compute_120"])
    return current


def test_a_chosen_gpu_becomes_the_current_one(two_gpus):
    assert [choose_device("cuda:1")] == two_gpus == [torch.device("cuda", 1)]


@pytest.mark.parametrize(
    ("capability", "runs"),
    [((6, 0), False), ((7, 0), False), ((7, 5), True), ((8, 6), False), ((13, 0), True)],
)
def test_a_gpu_without_kernels_is_never_chosen(capability, runs, two_gpus, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert (choose_device("auto").type == "cuda") == runs
    if not runs:
        assert "no kernels" in capsys.readouterr().err
        with pytest.raises(acatool.UserError, match="no kernels for a made-up GPU"):
            choose_device("cuda")


def test_a_mac_is_told_to_use_its_cpu():
    with pytest.raises(acatool.UserError, match="On a Mac"):
        choose_device("mps")


def test_ranks_never_share_one_gpu(two_gpus, monkeypatch):
    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    assert choose_device("cuda").index == 1
    with pytest.raises(acatool.UserError, match="every rank on one GPU"):
        choose_device("cuda:0")


def test_a_driver_that_is_too_old_is_named(two_gpus, monkeypatch, capsys):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail)
    assert choose_device("auto").type == "cpu"
    assert "too old" in capsys.readouterr().err
    with pytest.raises(acatool.UserError, match="too old"):
        choose_device("cuda")


@pytest.fixture
def providers_asked(two_gpus, monkeypatch):
    """onnxruntime lists every provider, and then runs on the CPU."""
    asked, load = [], runtime._load
    listed = [runtime.TENSORRT, runtime.CUDA, runtime.CPU]
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: listed)
    monkeypatch.setattr(
        runtime, "_load", lambda m, wanted, *_: asked.append(wanted) or load(m, [runtime.CPU])
    )
    return asked


def test_a_provider_that_fails_to_load_says_why(whole_run, providers_asked, monkeypatch, capsys):
    monkeypatch.setattr("onnxruntime.cuda_version", "12.8", raising=False)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    file = whole_run.folder / "model.onnx"
    assert runtime.Session(file, "auto").provider == runtime.CPU
    assert "built for CUDA 12.8" in capsys.readouterr().err
    with pytest.raises(acatool.UserError, match=r"built for CUDA 12\.8"):
        runtime.Session(file, "cuda")


def test_onnxruntime_gets_float32_the_runs_gpu_and_cuda_behind_tensorrt(whole_run, providers_asked):
    file, cuda = whole_run.folder / "model.onnx", (runtime.CUDA, {"device_id": 1, "use_tf32": 0})
    assert runtime.usable_device(file, "cuda:1") == "cpu"
    assert providers_asked[0] == [cuda, runtime.CPU]
    with pytest.raises(runtime.ProviderError):
        runtime.Session(file, "cuda:1", runtime.TENSORRT)
    assert providers_asked[-1] == [(runtime.TENSORRT, {"device_id": 1}), cuda, runtime.CPU]


@pytest.mark.parametrize(
    "start", [lambda **o: acatool.train("darts_v1", **o), acatool.nsa_train, acatool.run]
)
def test_one_process_goes_first_for_every_download(start, monkeypatch):
    inside, downloads = [], []

    @contextmanager
    def one_first():
        inside.append(True)
        yield
        inside.pop()

    def download(folder, split, download):
        downloads.append((split, bool(inside)))
        if split == "test":
            raise KeyboardInterrupt
        return SimpleNamespace(
            data=torch.zeros(20, 3, 8, 8, dtype=torch.uint8), labels=list(range(10)) * 2
        )

    monkeypatch.setattr(ranks, "one_first", one_first)
    monkeypatch.setattr(f"torchvision.datasets.{originals.DOWNLOADS['svhn']}", download)
    with pytest.raises(KeyboardInterrupt):
        start(data="svhn", recipe="quick", device="cpu")
    assert downloads == [("train", True), ("test", True)]
