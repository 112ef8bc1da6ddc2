import numpy as np
from PIL import Image
from scenes import picture

from tensorret.extract.thumbnail import Thumbnail


def test_any_shape_is_squeezed_as_pillow_would(photos, device):
    planes = [
        photos["coins"],
        photos["camera"][:20],
        photos["grass"][:30, :3],
        np.full((1, 1), 255, np.uint8),
    ]
    rows = Thumbnail(side=48).extract([picture(plane) for plane in planes], device)["thumbnail"]
    assert rows.counts.tolist() == [1] * 4
    expected = [Image.fromarray(plane).resize((48, 48), Image.Resampling.BILINEAR) for plane in planes]
    np.testing.assert_allclose(rows.values.cpu().int(), np.stack(expected), atol=1)
