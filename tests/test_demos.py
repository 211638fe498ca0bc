"""The demos end to end. The backbone is a small random one, so that no download is needed."""

import re
import subprocess
import sys

import hessian
import kernel
import numpy as np
import pictures
import pinn
import pytest
import torch
import transfer_learning
import vqe
from PIL import Image


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[512], depths=[1])
    transformers.ResNetModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}'
    )
    return str(folder)


@pytest.fixture
def photographs(tmp_path):
    """Dark and bright pictures, saved in the ways that people have them."""
    rng, root = np.random.default_rng(0), tmp_path / "data"
    forms = [("RGB", "JPG"), ("L", "jpeg"), ("RGBA", "PNG"), ("CMYK", "jpg"), ("P", "png")]
    for split in pictures.SPLITS:
        for name, level in (("dark $1", 30), ("hellé", 200)):
            (folder := root / split / name).mkdir(parents=True)
            for index, (mode, suffix) in enumerate(forms * 2):
                noise = rng.integers(level, level + 30, (40, 30 + index, 3), dtype=np.uint8)
                Image.fromarray(noise).convert(mode).save(folder / f"{index}.{suffix}")
    whole = (folder / "0.JPG").read_bytes()
    (root / "train" / ".ipynb_checkpoints").mkdir()
    (root / "train" / ".ipynb_checkpoints" / "copy.jpg").write_bytes(whole)
    (root / "train" / "loose.jpg").write_bytes(whole)
    (folder / "cut.jpg").write_bytes(whole[: len(whole) * 3 // 4])
    (folder / "Thumbs.db").write_bytes(b"\0" * 10)
    Image.new("P", (4, 4)).save(folder / "missing.gif")
    return root


def train(capsys, backbone, output, *options):
    transfer_learning.main(["--backbone", backbone, "--output", str(output), *map(str, options)])
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_on_a_folder(capsys, monkeypatch, backbone, photographs, tmp_path, device):
    options = "--data", photographs, "--device", device, "--seed", 1
    lines = train(capsys, backbone, tmp_path, *options)
    assert lines[0] == "2 classes, 20 training, 20 validation pictures"
    assert lines[1].startswith("skipped 5 stray files")
    assert lines[-2].startswith("classical head")
    assert lines[-1] == "validation accuracy 1.000"
    assert Image.open(tmp_path / "transfer_learning.png").width > 1000
    saved = torch.load(tmp_path / "transfer_learning.pt")
    model = transfer_learning.Head(
        512, transfer_learning.quantum_layer("auto"), len(saved["classes"])
    )
    model.load_state_dict(saved["state_dict"])

    monkeypatch.setattr(pictures, "_compute_features", None)  # the cache must answer
    assert train(capsys, backbone, tmp_path, *options) == lines
    (photographs / "val" / "hellé" / "0.JPG").unlink()
    with pytest.raises(TypeError, match="not callable"):  # and must not, once the pictures change
        train(capsys, backbone, tmp_path, *options)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.multi_gpu])]
)
def test_replicas_and_processes_train_as_one_does(capsys, backbone, photographs, tmp_path, device):
    def weights():
        return torch.load(tmp_path / "transfer_learning.pt")["state_dict"]

    (photographs / "train" / "hellé" / "0.JPG").unlink()
    for name in ("1.jpeg", "2.PNG"):  # so that the last batch leaves one process without a row
        (photographs / "train" / "hellé" / name).unlink()
    options = ["--data", str(photographs), "--epochs", "2", "--device", device]
    lines, expected = train(capsys, backbone, tmp_path, *options), weights()
    assert train(capsys, backbone, tmp_path, *options, "--data-parallel") == lines
    torch.testing.assert_close(weights(), expected)
    (tmp_path / "transfer_learning.pt").unlink()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2", transfer_learning.__file__]
    options += ["--backbone", backbone, "--output", str(tmp_path)]
    assert subprocess.check_output(torchrun + options, text=True, timeout=200).splitlines() == lines
    torch.testing.assert_close(weights(), expected)


def test_training_on_the_digits(capsys, backbone, tmp_path):
    lines = train(capsys, backbone, tmp_path, "--epochs", 1)
    assert lines[0] == "10 classes, 1437 training, 360 validation pictures"
    history = torch.load(tmp_path / "transfer_learning.pt")["history"]
    assert lines[-1] == f"validation accuracy {history['hybrid']['val'][-1]:.3f}"


def test_pictures_are_opened_as_people_see_them(tmp_path):
    def opened(image, name, **options):
        image.save(tmp_path / name, **options)
        return pictures.open_picture(tmp_path / name)

    (exif := Image.Exif())[0x0112] = 6  # taken with the camera on its side
    assert opened(Image.new("RGB", (8, 4)), "turned.jpg", exif=exif).size == (4, 8)
    assert opened(Image.new("RGBA", (1, 1)), "clear.png").getpixel((0, 0)) == (255, 255, 255)
    deep = Image.fromarray(np.full((1, 1), 100 * 257, np.uint16))
    assert opened(deep, "deep.png").getpixel((0, 0)) == (100, 100, 100)


def test_bad_input_ends_with_its_cause(capsys, backbone, photographs, tmp_path):
    with pytest.raises(SystemExit, match="is not a folder; expected train/CLASS/"):
        train(capsys, backbone, tmp_path, "--data", tmp_path)
    with pytest.raises(SystemExit, match="cannot load the backbone"):
        train(capsys, str(photographs), tmp_path, "--data", photographs)
    (photographs / "val" / "hellé").rename(photographs / "val" / "other")
    with pytest.raises(SystemExit, match="class 'other' is in val/"):
        train(capsys, backbone, tmp_path, "--data", photographs)
    with pytest.raises(SystemExit):
        train(capsys, backbone, tmp_path, "--device", "cuda:99")
    assert "cannot use --device cuda:99" in capsys.readouterr().err


def test_newton_reaches_the_ground_state(capsys, tmp_path):
    hessian.main(["--output", str(tmp_path)])
    assert float(re.search(r"Newton: error (\S+)", capsys.readouterr().out)[1]) < 1e-10
    assert (tmp_path / "hessian.png").exists()


def test_the_differential_equation_is_solved(capsys, tmp_path):
    pinn.main(["--output", str(tmp_path)])
    assert float(capsys.readouterr().out.split()[-1]) < 5e-3
    assert (tmp_path / "pinn.png").exists()


def test_both_optimisers_reach_the_energy_of_hydrogen(capsys, tmp_path):
    vqe.main(["--output", str(tmp_path)])
    errors = re.findall(r"error (\S+) hartree", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 1e-6
    assert vqe.exact_energy() == pytest.approx(-1.137270, abs=1e-6)  # the published full CI
    assert (tmp_path / "vqe.png").exists()


def test_both_kernels_classify(capsys, tmp_path):
    kernel.main(["--output", str(tmp_path)])
    accuracies = re.findall(r"test accuracy (\S+)", capsys.readouterr().out)
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 0.92
    assert (tmp_path / "kernel.png").exists()
