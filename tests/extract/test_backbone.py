import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from tensorret.core.errors import TensorretError
from tensorret.core.features import Picture
from tensorret.extract.backbone import Backbone

CPU = torch.device("cpu")
TINY = {
    "vit_small_patch14_dinov2": {"embed_dim": 24, "depth": 1, "num_heads": 2, "img_size": 56},
    "test_resnet": {},
}


def save_tiny(folder, architecture):
    torch.manual_seed(0)
    network = timm.create_model(architecture, **TINY[architecture]).eval()
    for parameter in network.parameters():  # fresh layer scales are near zero, which hides the pixels
        parameter.data.normal_(std=0.3)
    save_file(network.state_dict(), folder / "model.safetensors")
    config = {
        "architecture": architecture,
        "model_args": TINY[architecture],
        "pretrained_cfg": {
            "mean": [0.4, 0.5, 0.6],
            "std": [0.2, 0.3, 0.4],
            "num_classes": network.num_classes,
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    return network


def picture(height, width):
    generator = torch.Generator().manual_seed(height * width)
    pixels = torch.randint(256, (3, height, width), dtype=torch.uint8, generator=generator)
    return Picture(pixels, (0, 0, width, height))


def test_equals_the_network_on_normalised_pixels(tmp_path):
    network, image = save_tiny(tmp_path, "vit_small_patch14_dinov2"), picture(56, 56)
    mean, deviation = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.4]])[:, :, None, None]
    expected = F.normalize(network((image.pixels[None] / 255 - mean) / deviation))
    for bfloat16, tolerance in [(False, 1e-5), (True, 0.03)]:
        stage = Backbone(model=str(tmp_path), max_side=56, bfloat16=bfloat16)
        assert (stage.extract([image], CPU)["backbone"].values - expected).abs().max() < tolerance


@pytest.mark.parametrize("architecture", TINY)
def test_mixed_shapes_keep_their_order(tmp_path, architecture):
    save_tiny(tmp_path, architecture)
    stage = Backbone(model=str(tmp_path), max_side=64, bfloat16=False)
    pictures = [picture(*shape) for shape in [(40, 56), (56, 20), (1, 1), (41, 56), (1, 56)]]
    together = stage.extract(pictures, CPU)["backbone"].values
    alone = torch.cat([stage.extract([one], CPU)["backbone"].values for one in pictures])
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(together.norm(dim=1), torch.ones(5))
    assert torch.pdist(together).min() > 1e-4


@pytest.mark.parametrize("name", ["", "missing"])
def test_without_weights_says_what_to_do(tmp_path, name):
    with pytest.raises(TensorretError, match=r"method\.backbone\.model=FOLDER"):
        Backbone(model=str(tmp_path / name)).extract([picture(8, 8)], CPU)
