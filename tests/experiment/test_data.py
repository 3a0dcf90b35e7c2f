import gzip
import struct
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from analognn.experiment import ExperimentError, load_data
from analognn.experiment.data import folder
from analognn.experiment.data.split import Split, flip, shift

PIXELS = np.arange(6 * 4 * 4, dtype=np.uint8).reshape(6, 4, 4)
LABELS = np.array([3, 1, 4, 1, 5, 9], np.uint8)


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(path, suffix="", zipped=False, pixels=PIXELS, labels=LABELS):
    path.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for name, array in ((f"{part}-images-idx3-ubyte", pixels), (f"{part}-labels-idx1-ubyte", labels)):
            (path / (name + suffix)).write_bytes(gzip.compress(idx_bytes(array)) if zipped else idx_bytes(array))


def write_image(path, mode="RGB", colour=(255, 0, 0), size=(8, 8), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)


@pytest.fixture
def pets(tmp_path):
    for part in ("train", "test"):
        write_image(tmp_path / "pets" / part / "cat" / "a.png")
        write_image(tmp_path / "pets" / part / "dog" / "a.png", colour=(0, 0, 255))
    return tmp_path / "pets"


def test_the_digits_ship_with_the_package():
    data = load_data()
    assert (len(data.train), len(data.test), data.shape) == (1438, 359, (1, 8, 8))
    x, y = data.train[:]
    assert (x.min(), x.max()) == (0, 1)
    assert (x[0, 0, 0] * 16).tolist() == [0, 0, 5, 13, 9, 1, 0, 0] and y[0] == 0
    assert data.test.labels.bincount().min() >= 35


@pytest.mark.parametrize("place", ["", "MNIST/raw"])
@pytest.mark.parametrize(("suffix", "zipped"), [("", False), (".gz", True), (".gz", False)])
def test_idx_files_are_read_zipped_or_not(tmp_path, place, suffix, zipped):
    write_idx(tmp_path / place, suffix, zipped)
    x, y = load_data("mnist", tmp_path).test[:]
    torch.testing.assert_close(x[:, 0], torch.from_numpy(PIXELS) / 255)
    assert y.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (idx_bytes(PIXELS)[:-5], "truncated: it holds 91 of the 96 bytes"),
        (idx_bytes(PIXELS)[:9], "truncated"),
        (b"", "truncated"),
        (gzip.compress(idx_bytes(PIXELS))[:-20], "truncated"),
        (gzip.compress(idx_bytes(PIXELS))[:-8] + bytes(8), "damaged"),
        (idx_bytes(PIXELS) + b"x", "more than"),
        (b"<html>404 Not Found</html>", "not an IDX file"),
        (struct.pack(">4I", 0x803, 2**31, 28, 28), "over 2 GiB"),
        (idx_bytes(PIXELS[:5]), "5 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_idx_file_is_named_with_the_fix(tmp_path, content, words):
    write_idx(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(ExperimentError, match=rf"train-images-idx3-ubyte .*{words}.* again"):
        load_data("mnist", tmp_path)


def test_fashion_is_not_taken_for_mnist(tmp_path):
    write_idx(tmp_path, pixels=np.zeros((60_000, 1, 1), np.uint8), labels=(np.arange(60_000) % 10).astype(np.uint8))
    assert load_data("fashion-mnist", tmp_path).classes[1] == "Trouser"
    with pytest.raises(ExperimentError, match="holds fashion-mnist, not mnist"):
        load_data("mnist", tmp_path)


@pytest.mark.parametrize(("name", "dataset"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_a_missing_set_is_downloaded_once(tmp_path, monkeypatch, name, dataset):
    calls = []

    def download(root, download):
        calls.append(download)
        write_idx(Path(root, dataset, "raw"))

    monkeypatch.setattr(f"torchvision.datasets.{dataset}", download)
    assert len(load_data(name, tmp_path / "new").train) == len(load_data(name, tmp_path / "new").train) == 6
    assert calls == [True]


@pytest.mark.parametrize(
    ("name", "words"), [("mnist", r"t10k-labels-idx1-ubyte.*MNIST.raw"), ("cifar10", "python.tar")]
)
def test_a_failed_download_says_where_to_put_the_files(tmp_path, name, words):
    with pytest.raises(ExperimentError, match=f"could not be downloaded.*Put .*{words}"):
        load_data(name, tmp_path)


def test_cifar10_comes_through_torchvision_channels_first(tmp_path, monkeypatch):
    def dataset(root, train, download):
        pixels = np.zeros((3 if train else 2, 32, 32, 3), np.uint8)
        pixels[:, 1, 2, 0] = 255
        return SimpleNamespace(data=pixels, targets=[1] * len(pixels), classes=["airplane", "automobile"])

    monkeypatch.setattr("torchvision.datasets.CIFAR10", dataset)
    data = load_data("cifar10", tmp_path)
    assert (data.name, len(data.train), len(data.test), data.shape) == ("cifar10", 3, 2, (3, 32, 32))
    assert (data.train[:][0][0] > -1).nonzero().tolist() == [[0, 1, 2]]


def test_a_copy_of_cifar10_keeps_its_own_name(pets):
    pets.rename(pets.with_name("cifar10-jpeg"))
    assert load_data("cifar10", pets.parent).name == "cifar10-jpeg"


def test_real_mnist(data_dir):
    data = load_data("mnist", data_dir)
    assert (len(data.train), len(data.test), data.shape) == (60_000, 10_000, (1, 28, 28))
    assert data.train[:5][1].tolist() == [5, 0, 4, 1, 9]


def test_stray_files_are_passed_over(pets):
    for name in (
        "train/notes.txt",
        "train/cat/Thumbs.db",
        "train/cat/._a.png",
        "train/.cache/x.png",
        "train/loose.png",
    ):
        (pets / name).parent.mkdir(exist_ok=True)
        (pets / name).write_bytes(b"not an image")
    (pets / "train" / "empty").mkdir()
    write_image(pets / "train" / "cat" / "2024" / "B.JPG")
    data = load_data(pets)
    assert data.classes == ("cat", "dog")
    assert data.train.labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("z.png", "L", 51, (51, 51, 51)),
        ("z.png", "1", 1, (255, 255, 255)),
        ("z.png", "I;16", 51 * 257, (51, 51, 51)),
        ("z.png", "RGBA", (9, 9, 9, 0), (255, 255, 255)),
        ("z.gif", "P", (0, 255, 0), (0, 255, 0)),
        ("z.tif", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
    ],
)
def test_colour_modes_mix(pets, name, mode, colour, expected):
    write_image(pets / "train" / "dog" / name, mode, colour)
    x, _ = load_data(pets, pixels="unit").train[:]
    torch.testing.assert_close(x[-1, :, 0, 0] * 255, torch.tensor(expected).float())


def test_pixels_fit_the_unit_range(pets):
    assert load_data(pets).train[:1][0][0, :, 0, 0].tolist() == pytest.approx([1, -1, -1])
    assert load_data(pixels="signed").train[:][0].min() == -1
    for path in pets.rglob("*.png"):
        write_image(path, "L", 0)
    assert load_data(pets).shape == (1, 8, 8) and load_data(pets).train[:][0].max() == 0


def test_differing_sizes_are_scaled(pets):
    write_image(pets / "train" / "dog" / "big.png", size=(50, 30))
    assert load_data(pets).shape == (3, 8, 8)
    assert load_data(pets, size=12).shape == (3, 12, 12)


def test_a_photo_is_turned_upright(pets):
    image, exif = Image.new("RGB", (8, 8)), Image.Exif()
    image.putpixel((0, 0), (255, 255, 255))
    exif[0x0112] = 3  # upside down
    image.save(pets / "train" / "dog" / "z.png", exif=exif)
    assert load_data(pets).train[:][0][-1, 0, 7, 7] > 0.99


@pytest.mark.parametrize("keep", [0, 50])
def test_a_damaged_image_is_named(pets, keep):
    path = pets / "test" / "dog" / "a.png"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ExperimentError, match=r"test.dog.a\.png cannot be read.*Replace"):
        load_data(pets)


def test_labels_follow_the_training_classes(pets):
    (pets / "test" / "cat" / "a.png").unlink()
    assert load_data(pets).test.labels.tolist() == [1]
    (pets / "test" / "dog").rename(pets / "test" / "Dogs")
    with pytest.raises(ExperimentError, match=r'"Dogs" in test/.*"dog"'):
        load_data(pets)
    (pets / "test").rename(pets / "val")
    with pytest.raises(ExperimentError, match="no images in test/CLASS"):
        load_data(pets)


def test_a_small_set_is_decoded_once_and_a_large_one_as_needed(pets, monkeypatch):
    small = load_data(pets)
    monkeypatch.setattr(folder, "IN_MEMORY_BYTES", 100)
    large = load_data(pets)
    assert torch.equal(small.train[:][0], large.train[:][0])
    (pets / "train" / "cat" / "a.png").unlink()
    assert len(small.train[:][0]) == 2
    with pytest.raises(ExperimentError, match=r"a\.png"):
        large.train[:]


def test_an_archive_reads_like_its_folder(pets, monkeypatch):
    path = pets.with_name("pets.tar.gz")
    with tarfile.open(path, "w:gz") as archive:
        archive.add(pets, "pets")
    data = load_data(path)
    assert data.name == "pets" and torch.equal(data.test[:][0], load_data(pets).test[:][0])
    with monkeypatch.context() as patch, pytest.raises(ExperimentError, match="Unpack it"):
        patch.setattr(folder, "IN_MEMORY_BYTES", 100)
        load_data(path)
    path.write_bytes(path.read_bytes()[:-150])
    with pytest.raises(ExperimentError, match="not a readable tar archive"):
        load_data(path)


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 9))
def test_shards_hold_each_image_once(count, world, batch_size):
    split = Split(torch.zeros(count, 1, 1, 1, dtype=torch.uint8), torch.arange(count))
    seen = [y for rank in range(world) for _, y in split.shard(rank, world).batches(batch_size, shuffle=True)]
    assert sorted(torch.cat(seen).tolist()) == list(range(count))


def test_a_subset_spans_classes_that_are_stored_in_order():
    split = Split(torch.zeros(1000, 1, 1, 1, dtype=torch.uint8), torch.arange(1000) // 250)
    assert split.subset(40)[:][1].unique().tolist() == [0, 1, 2, 3]


def test_augmentation_moves_and_mirrors_each_image_on_its_own():
    x = torch.zeros(200, 2, 5, 7)
    x[:, 1, 2, 1] = 1
    assert {tuple(p[1:]) for p in shift(x, 1).nonzero().tolist()} == {(1, r, c) for r in (1, 2, 3) for c in (0, 1, 2)}
    assert {tuple(p[1:]) for p in flip(x).nonzero().tolist()} == {(1, 2, 1), (1, 2, 5)}
