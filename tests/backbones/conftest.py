import json

import pytest
import safetensors.torch
import torch


def save_random(folder, name):
    """A tiny timm model with random weights and batch norms, as the hub would have it."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name)
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        for values in (norm.weight, norm.running_var):
            torch.nn.init.uniform_(values, 0.5, 1.5)
        for values in (norm.bias, norm.running_mean):
            torch.nn.init.normal_(values, std=0.2)
    folder.mkdir()
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    about = model.pretrained_cfg | {"license": "made-up"}
    (folder / "config.json").write_text(json.dumps({"architecture": name, "pretrained_cfg": about}))
    return folder


@pytest.fixture(scope="session")
def weights_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("backbones")
    return lambda name: root / name if (root / name).exists() else save_random(root / name, name)


@pytest.fixture
def backbone(weights_of):
    return weights_of("test_efficientnet")
