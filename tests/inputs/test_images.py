import base64
import http.server
import io
import struct
import threading
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import zoo
from tests.tiny import picture
from zoo.inputs import sources
from zoo.inputs.image_files import read_image

PIXELS = np.array(picture(10, 14))


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


PNG = encoded(Image.fromarray(PIXELS))


def test_every_kind_of_source_gives_the_same_pixels(hub, tmp_path):
    path = tmp_path / "é: 1.png"
    path.write_bytes(PNG)
    (tmp_path / "a.png").write_bytes(PNG)
    hub.repositories["my/site"] = tmp_path
    planes = torch.from_numpy(PIXELS).permute(2, 0, 1)
    sources = [
        path, str(path), path.as_uri(), PNG, Image.open(path), f"{hub.url}/my/site/resolve/main/a.png",
        f"data:image/png;base64,{base64.b64encode(PNG).decode()}", f"data:;base64,{base64.encodebytes(PNG).decode()}",
        PIXELS, PIXELS.astype(np.int64), PIXELS / 255, planes, planes / 255,
        planes.numpy(), PIXELS.astype(np.uint16) * 257, (PIXELS.astype(np.uint16) * 257).astype(">u2"), planes.float(),
    ]  # fmt: skip
    for source in sources:
        assert np.array_equal(read_image(source), PIXELS), type(source)


# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda x: x, 2: np.fliplr, 3: lambda x: np.rot90(x, 2), 4: np.flipud, 5: lambda x: x.swapaxes(0, 1),
    6: np.rot90, 7: lambda x: np.rot90(x, 2).swapaxes(0, 1), 8: lambda x: np.rot90(x, -1),
}  # fmt: skip


@pytest.mark.parametrize("orientation", STORED)
def test_every_exif_orientation_comes_out_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(STORED[orientation](PIXELS)), exif=exif)
    for source in (
        data,
        Image.open(io.BytesIO(data)),
        read_image(data),
        encoded(Image.open(io.BytesIO(data)), "TIFF", exif=exif),
    ):
        assert np.array_equal(read_image(source), PIXELS)


def test_transparency_is_blended_on_white():
    rgba = np.array([[[0, 0, 0, 0], [255, 0, 0, 128], [0, 0, 255, 255]]] * 2, np.uint8)
    for source in (rgba, Image.fromarray(rgba), encoded(Image.fromarray(rgba))):
        assert np.array(read_image(source))[0].tolist() == [[255, 255, 255], [255, 127, 127], [0, 0, 255]]
    assert read_image(encoded(Image.new("P", (2, 2)), "GIF", transparency=0)).getpixel((0, 0)) == (255, 255, 255)


def test_16_bit_grey_is_scaled_and_cmyk_is_converted():
    assert read_image(encoded(Image.fromarray(np.full((2, 2), 128 * 257, np.uint16)))).getpixel((0, 0)) == (128,) * 3
    assert read_image(encoded(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF")).getpixel((0, 0)) == (0, 255, 255)


def test_a_dark_16_bit_pgm_stays_dark():
    assert read_image(b"P5 1 1 65535 " + (255).to_bytes(2)).getpixel((0, 0)) == (1, 1, 1)


@pytest.mark.parametrize("name", ["shots/a.png", "shots/take #1.png", "shots/what?.png", "shots/100%25.png"])
def test_a_path_may_follow_the_file_scheme_as_it_is(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shots").mkdir()
    (tmp_path / name).write_bytes(PNG)
    for url in (f"file://{name}", f"file://{tmp_path / name}", (tmp_path / name).as_uri()):
        assert np.array_equal(read_image(url), PIXELS)


def test_a_download_that_ends_early_is_refused():
    class CutShort(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 1000\r\n\r\n" + bytes(600))

    with http.server.HTTPServer(("127.0.0.1", 0), CutShort) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(zoo.InputError, match="ended after 600 of 1,000 bytes"):
            sources.resolve(f"http://127.0.0.1:{server.server_port}/a.ts")


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no such file.jpg", "cannot read no such file.jpg: No such file"),
        (b"plain text", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a picture"),
        (PNG[:100], "truncated"),
        (claiming(13_000, 13_000), "over 160,000,000 pixels"),
        (claiming(90_000, 90_000), "over 160,000,000 pixels"),
        ("data:image/png;base64,A", "not valid base64"),
        (PIXELS / 100, "floats from 0 to 1"),
        (PIXELS - 128.0, "floats from 0 to 1"),
        (torch.empty(3, 8, 8, device="meta"), "cannot read the image"),
        ("data:image/png;base64,AAAA,AAAA", "holds several files"),
        (np.zeros((2, 5, 5, 3), np.uint8), r"not \[2, 5, 5, 3\]"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (7, "not int"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_unreadable_image_says_why(source, message):
    with pytest.raises(zoo.InputError, match=message):
        read_image(source)


def test_a_missing_or_huge_download_says_why(hub, tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(PNG)
    hub.repositories["my/site"] = tmp_path
    with pytest.raises(zoo.InputError, match="404"):
        read_image(f"{hub.url}/my/site/resolve/main/b.png")
    monkeypatch.setattr(sources, "MAX_DOWNLOAD", 100)
    with pytest.raises(zoo.InputError, match="over 100 bytes"):
        read_image(f"{hub.url}/my/site/resolve/main/a.png")


def test_a_picture_past_the_ratio_limit_names_it(vision_model):
    with pytest.raises(zoo.InputError, match="201 x 1 is too thin: the limit is 200 to 1"):
        vision_model.processor("Hi", images=[picture(1, 201)])


@pytest.mark.parametrize("budget", [64, 100, 1000])
@pytest.mark.parametrize("size", [(1, 1), (1, 200), (300, 2), (27, 257), (90, 90)])
def test_a_budget_is_never_exceeded_and_no_side_is_zero(checkpoint, budget, size):
    processor = zoo.from_config(checkpoint("qwen3_vl"), device="meta", max_pixels=budget).processor
    ((_, rows, columns),) = processor("Hi", images=[picture(*size)])["image_grid_thw"].tolist()
    assert min(rows, columns) >= 2
    assert rows * columns * 16 <= budget


def test_a_slow_picture_gets_one_hint_unless_its_budget_was_chosen(copy_of, caplog):
    folder = copy_of("qwen3_vl").edit(section="text_config", max_position_embeddings=9999)
    zoo.load(folder, max_pixels=10**6).processor("Hi", images=[picture(400, 400)])
    processor = zoo.load(folder).processor
    processor("Hi", images=[picture(80, 80)])
    assert not caplog.messages
    processor("Hi", images=[picture(400, 400)] * 2)
    (hint,) = caplog.messages
    assert "2,500 tokens" in hint
    assert "max_pixels=64000" in hint


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_a_damaged_file_is_read_or_refused_and_never_crashes(kind):
    exif, rng, outcomes = Image.Exif(), np.random.default_rng(0), set()
    exif.update({0x0112: 6, 0x010F: "Camera", 0x011A: 72.0})
    for _ in range(200):
        data = bytearray(encoded(Image.fromarray(PIXELS), kind, exif=exif))
        data[rng.integers(min(300, len(data)))] = rng.integers(256)
        try:
            outcomes.add(read_image(data).mode)
        except zoo.InputError:
            outcomes.add("refused")
    assert "refused" in outcomes <= {"RGB", "refused"}
