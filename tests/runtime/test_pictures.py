import numpy as np
import pytest
from PIL import ExifTags, Image

from publisher import PublisherError
from publisher.runtime.image_files import read_mask, read_picture
from tests.drawing import mask, photo


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo(32, 16).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    assert read_picture(tmp_path / "phone.png").tobytes() == photo(32, 16).tobytes()


def test_sixteen_bit_grey_keeps_its_tones(tmp_path):
    Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16)).save(tmp_path / "scan.png")
    assert np.asarray(read_picture(tmp_path / "scan.png"))[0, :, 0].tolist() == [0, 128, 255]


def test_a_mask_painted_on_a_transparent_layer(tmp_path):
    for colour in ("white", "black"):
        layer = Image.new("RGB", mask().size, colour)
        layer.putalpha(mask())
        layer.save(tmp_path / f"{colour}.png")
    assert read_mask(tmp_path / "white.png").tobytes() == mask().tobytes()
    with pytest.raises(PublisherError, match="has no white"):
        read_mask(tmp_path / "black.png")
