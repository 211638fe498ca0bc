"""The demos end to end. The backbone is a small random one, so that no download is needed."""

import re
import struct
import subprocess
import sys
import unicodedata
import zlib

import couplings
import hessian
import ising
import kernel
import kicked_ising
import maxcut
import networkx
import noisy_classifier
import numpy as np
import pictures
import pinn
import pulse
import pytest
import torch
import transfer_learning
import vqe
from PIL import Image

import qtorch as qt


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
    Image.new("RGB", (16, 16)).save(folder / "favicon.ico")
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


TWO_GPUS = [pytest.mark.gpu, pytest.mark.multi_gpu]
NO_DDP = pytest.mark.real_gpu("DistributedDataParallel calls NCCL from C++")


@pytest.mark.parametrize(
    ("device", "ways"),
    [
        ("cpu", "qt torchrun"),
        pytest.param("cuda", "qt nn", marks=TWO_GPUS),
        pytest.param("cuda", "torchrun", marks=[*TWO_GPUS, NO_DDP]),
    ],
)
def test_replicas_and_processes_train_as_one_does(
    capsys, monkeypatch, backbone, photographs, tmp_path, device, ways
):
    def weights():
        return torch.load(tmp_path / "transfer_learning.pt")["state_dict"]

    (photographs / "train" / "hellé" / "0.JPG").unlink()
    for name in ("1.jpeg", "2.PNG"):  # so that the last batch leaves one process without a row
        (photographs / "train" / "hellé" / name).unlink()
    (third := photographs / "train" / "red").mkdir()  # for the recipe that standardises features
    for index in range(8):  # which keeps that last batch
        Image.new("RGB", (40, 30), (150 + 10 * index, 20, 20)).save(third / f"{index}.png")
    options = ["--data", str(photographs), "--epochs", "2", "--device", device]
    lines, expected = train(capsys, backbone, tmp_path, *options), weights()
    for way in ways.split():
        (tmp_path / "transfer_learning.pt").unlink()
        if way == "torchrun":
            command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
            command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", transfer_learning.__file__]
            command += [*options, "--backbone", backbone, "--output", str(tmp_path)]
            printed = subprocess.check_output(command, text=True, timeout=200).splitlines()
        else:
            if way == "nn":
                monkeypatch.setattr("qtorch.DataParallel", torch.nn.DataParallel)
            printed = train(capsys, backbone, tmp_path, *options, "--data-parallel")
        assert printed == lines
        torch.testing.assert_close(weights(), expected)


def test_training_on_the_digits(capsys, backbone, tmp_path):
    lines = train(capsys, backbone, tmp_path, "--epochs", 1)
    assert lines[0] == "10 classes, 1437 training, 360 validation pictures"
    history = torch.load(tmp_path / "transfer_learning.pt")["history"]
    assert lines[-1] == f"validation accuracy {history['hybrid']['val'][-1]:.3f}"


def train_on_clusters(monkeypatch, output, n_classes, *options):
    """Return the checkpoint's path and the splits, for features that are clusters in 64 dimensions.

    Like a backbone's, they are off centre and of uneven scale, and some are always zero.
    """
    centres, scales = torch.randn(n_classes, 64), torch.logspace(-2, 0, 64)
    scales[:8] = 0
    labels = torch.arange(300) % n_classes
    splits = {
        split: ((centres[labels] + 0.5 * torch.randn(300, 64) + 5) * scales, labels)
        for split in pictures.SPLITS
    }
    dataset = pictures.Dataset(
        [str(label) for label in range(n_classes)],
        dict.fromkeys(splits, [np.zeros((1, 1), np.uint8)] * 300),
        dict.fromkeys(splits, labels.tolist()),
    )
    monkeypatch.setattr(transfer_learning, "load", lambda arguments: (dataset, splits))
    transfer_learning.main(["--output", str(output), *options])
    return output / "transfer_learning.pt", splits


def test_ten_classes_are_learnt_as_well_as_without_the_circuit(monkeypatch, tmp_path):
    checkpoint, splits = train_on_clusters(monkeypatch, tmp_path, 10, "--epochs", "8")
    history = torch.load(checkpoint)["history"]
    hybrid, classical = history["hybrid"]["val"], history["classical"]["val"]
    assert len(hybrid) == len(classical) == 8
    assert hybrid[-1] >= 0.93 and abs(hybrid[-1] - classical[-1]) <= 0.02
    head = transfer_learning.load_head(checkpoint)
    assert transfer_learning.accuracy(head, splits["val"]) == hybrid[-1]


def test_many_classes_share_ten_wires(monkeypatch, tmp_path):
    checkpoint, _ = train_on_clusters(monkeypatch, tmp_path, 100, "--epochs", "1")
    assert transfer_learning.load_head(checkpoint).after.weight.shape == (100, 10)


def test_two_classes_get_the_papers_recipe():
    recipe = transfer_learning.choose_recipe(2, 10_000)
    assert (recipe.wires, recipe.entangler, recipe.batch, recipe.rate) == (4, "cx", 4, 4e-4)
    assert not (recipe.standardise or recipe.cosine_schedule)
    assert recipe.weight_decay == recipe.label_smoothing == 0


def test_features_that_never_vary_stay_finite():
    features = torch.ones(5, 3)
    mean, scale = transfer_learning.mean_and_scale(features)
    assert ((features - mean) / scale).isfinite().all()


def test_a_checkpoint_of_0_2_0_opens_with_its_own_circuit(tmp_path):
    before, w, after = torch.nn.Linear(7, 4), torch.randn(6, 4), torch.nn.Linear(4, 10)
    weights = {
        **before.state_dict(prefix="before."),
        "middle.w": w,
        **after.state_dict(prefix="after."),
    }
    about = {"classes": list("0123456789"), "backbone": "microsoft/resnet-50", "history": {}}
    torch.save({"state_dict": weights, **about}, tmp_path / "old.pt")
    x, circuit = qt.Parameter("x", 4), qt.Circuit(4)
    for wire in range(4):
        circuit.h(wire).ry(x[wire], wire)
    for angles in w:
        circuit.cx(0, 1).cx(2, 3).cx(1, 2)
        for wire in range(4):
            circuit.ry(angles[wire], wire)
    middle = qt.QuantumLayer(circuit, qt.expval([qt.Z(wire) for wire in range(4)]), "x")
    features = torch.randn(3, 7)
    expected = after(middle(before(features).tanh() * (torch.pi / 2)))
    torch.testing.assert_close(transfer_learning.load_head(tmp_path / "old.pt")(features), expected)


def test_pictures_are_opened_as_people_see_them(tmp_path):
    def opened(image, name, **options):
        image.save(tmp_path / name, **options)
        return pictures.open_picture(tmp_path / name)

    (exif := Image.Exif())[0x0112] = 6  # taken with the camera on its side
    assert opened(Image.new("RGB", (8, 4)), "turned.jpg", exif=exif).size == (4, 8)
    assert opened(Image.new("RGBA", (1, 1)), "clear.png").getpixel((0, 0)) == (255, 255, 255)
    deep = Image.fromarray(np.full((1, 1), 100 * 257, np.uint16))
    assert opened(deep, "deep.png").getpixel((0, 0)) == (100, 100, 100)


def two_classes(root):
    for folder in (root / split / name for split in pictures.SPLITS for name in "ab"):
        folder.mkdir(parents=True)
        Image.new("RGB", (4, 4), "red").save(folder / "0.png")
    return root / "train"


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        ("tif", np.float32, 1),
        ("tif", np.float32, 1.5),
        ("tif", np.float32, 255),
        ("tif", np.int32, 255),
        ("tif", np.int32, 2**31 - 1),
        ("tif", np.uint32, 2**32 - 1),
        ("png", np.uint16, 4095),
        ("png", np.uint16, 65535),
    ],
)
def test_deep_grey_pictures_share_one_scale(tmp_path, suffix, dtype, white):
    train = two_classes(tmp_path)
    for name, levels in (("bright", [0, 102, 255]), ("dim", [0, 25, 51])):
        path = train / "a" / f"{name}.{suffix}"
        values = (np.array([levels]) * (white / 255)).astype(dtype)
        Image.fromarray(values.view(np.int32) if dtype is np.uint32 else values).save(path)
        if dtype is np.uint32:  # Pillow writes SampleFormat 2, for signed
            signed, unsigned = (struct.pack("<HHII", 339, 3, 1, kind) for kind in (2, 1))
            path.write_bytes(path.read_bytes().replace(signed, unsigned))
    dataset = pictures.load_folder(tmp_path)
    _, bright, dim, _ = (
        pictures.open_picture(p, dataset.whites) for p in dataset.pictures["train"]
    )
    np.testing.assert_array_equal(np.asarray(bright)[0, :, 0], [0, 102, 255])
    np.testing.assert_array_equal(np.asarray(dim)[0, :, 0], [0, 25, 51])
    assert not dataset.skipped and not dataset.dark


def test_pictures_that_cannot_be_read_rightly_are_named(tmp_path):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    folder = two_classes(tmp_path) / "a"
    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)  # one pixel of 16-bit colour
    pixel = b"IDAT" + zlib.compress(struct.pack(">BHHH", 0, 4095, 2000, 0))
    chunks = b"".join(map(chunk, (header, pixel, b"IEND")))
    (folder / "colour.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    Image.fromarray(np.float32([[-1, 1]])).save(folder / "signed.tif")
    for bits in (12, 16):
        Image.fromarray(np.uint16([[2**bits - 1]])).save(folder / f"{bits}.png")
    dataset = pictures.load_folder(tmp_path)
    assert "12 of its 16 bits" in dataset.skipped[folder / "colour.png"]
    assert "negative" in dataset.skipped[folder / "signed.tif"]
    assert list(dataset.dark) == [folder / "12.png"]
    (folder.parent / "c").mkdir()
    Image.new("RGB", (16, 16)).save(folder.parent / "c" / "0.ico")
    with pytest.raises(pictures.InputError, match="class 'c' has no photograph.*not a readable"):
        pictures.load_folder(tmp_path)


def test_thumbnails_gifs_and_two_spellings_of_a_class(tmp_path):
    train = two_classes(tmp_path)
    for folder in (train / "@eaDir", train / "a" / "@eaDir" / "0.png"):
        folder.mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(folder / "SYNOPHOTO_THUMB_M.jpg")
    for split, form in zip(pictures.SPLITS, ("NFD", "NFC"), strict=True):
        (folder := tmp_path / split / unicodedata.normalize(form, "é")).mkdir()
        Image.new("RGB", (4, 4), "blue").save(folder / "0.gif")
    dataset = pictures.load_folder(tmp_path)
    assert dataset.classes == ["a", "b", "é"]
    assert dataset.labels == {"train": [0, 1, 2], "val": [0, 1, 2]}
    assert pictures.open_picture(dataset.pictures["val"][2]).getpixel((0, 0)) == (0, 0, 255)


@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege there")
def test_links_are_followed_to_each_folder_once(tmp_path):
    train, elsewhere = two_classes(tmp_path / "data"), two_classes(tmp_path / "more") / "a"
    links = {"a/up": train, "a/root": tmp_path, "a/other": train / "b", "c": elsewhere}
    for name, target in {**links, "c/back": train / "a"}.items():
        (train / name).symlink_to(target)
    dataset = pictures.load_folder(train.parent)
    assert dataset.pictures["train"] == [train / name / "0.png" for name in "abc"]
    assert len(dataset.skipped) == 4 and "a link to a parent" in pictures.summarise(dataset.skipped)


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


def test_a_chains_couplings_are_learned(tmp_path, capsys):
    couplings.main(["--spins", "3", "--output", str(tmp_path)])
    assert float(re.findall(r"a coupling (\S+)", capsys.readouterr().out)[-1]) < 1e-3
    assert (tmp_path / "couplings.png").stat().st_size > 10_000


def test_a_pulse_that_knows_of_the_decay_does_better(tmp_path, capsys):
    pulse.main(["--spins", "2", "--slices", "10", "--steps", "60", "--output", str(tmp_path)])
    unaware, aware = map(float, re.findall(r"decay is (\S+)", capsys.readouterr().out))
    assert unaware + 0.02 < aware < 1
    assert (tmp_path / "pulse.png").stat().st_size > 10_000


def test_fixed_angles_cut_a_graph_without_short_cycles_as_published(tmp_path, capsys):
    gamma, beta, published = maxcut.FIXED[2]
    cuts = maxcut.cut_probabilities(networkx.heawood_graph(), 2)(gamma=gamma, beta=beta)
    assert cuts.tolist() == pytest.approx([published] * 21, abs=1e-5)
    maxcut.main(["--nodes", "12", "--depth", "2", "--output", str(tmp_path)])
    found = re.findall(r"fixed angles (\S+), trained (\S+)", capsys.readouterr().out)
    assert [0 <= float(trained) - float(fixed) < 0.01 for fixed, trained in found] == [True] * 2
    assert (tmp_path / "maxcut.png").stat().st_size > 10_000


def test_the_kicked_ising_model_comes_near_its_exact_curves(tmp_path, capsys, monkeypatch):
    assert {
        len(each)
        for each in networkx.minimum_cycle_basis(networkx.Graph(kicked_ising.heavy_hexagons()))
    } == {12}
    monkeypatch.delitem(kicked_ising.OBSERVABLES, "weight 17")  # whose exact curve takes seconds
    kicked_ising.main(["--angles", "4", "--thresholds", "1e-3", "--output", str(tmp_path)])
    errors = [*map(float, re.findall(r"up to (\S+),", capsys.readouterr().out))]
    assert max(errors[::2]) < 0.02 and min(errors[1::2]) > 0.1  # without noise, and with it
    assert (tmp_path / "kicked_ising.png").stat().st_size > 10_000


def test_an_ising_chain_comes_within_a_percent_of_its_closed_form(tmp_path, capsys):
    terms = [(-1.0, "ZZ", [0, 1]), (-1.0, "ZZ", [1, 2])] + [(-0.7, "X", [i]) for i in range(3)]
    values, vectors = np.linalg.eigh(sum(c * couplings.word_matrix(*t, 3) for c, *t in terms))
    x = [vectors[:, 0] @ couplings.word_matrix("X", [i], 3) @ vectors[:, 0] for i in range(3)]
    assert np.hstack(ising.ground_state(3, 0.7)) == pytest.approx([values[0], *x])
    ising.main(["--depth", "4", "--steps", "60", "--output", str(tmp_path)])
    assert 0 < float(re.findall(r"relative error (\S+)", capsys.readouterr().out)[0]) < 0.01
    assert (tmp_path / "ising.png").stat().st_size > 10_000


def test_the_noisy_classifier_reports_its_three_tests(tmp_path, capsys):
    sizes = "--steps 2 --batch 2 --test-trajectories 2 --test-samples 4"
    noisy_classifier.main([*sizes.split(), "--output", str(tmp_path)])
    errors = re.findall(r"squared error (\S+)", capsys.readouterr().out)
    assert len(errors) == 3 and all(0 < float(error) < 9 for error in errors)
    assert (tmp_path / "noisy_classifier.png").stat().st_size > 10_000


@pytest.mark.skipif(sys.platform != "linux", reason="needs PySCF")
def test_lithium_hydride_dissociates_as_exact_diagonalisation_says(tmp_path, capsys):
    import dissociation  # here, since the extras bring PySCF on Linux only

    dissociation.main(["--points", "3", "--output", str(tmp_path)])
    assert 0 < float(re.findall(r"on the curve: (\S+)", capsys.readouterr().out)[0]) < 1.6e-3
    assert (tmp_path / "dissociation.png").stat().st_size > 10_000


@pytest.mark.skipif(sys.platform != "linux", reason="needs PySCF")
def test_the_force_on_nitrogen_is_the_slope_of_its_energy(tmp_path, capsys):
    import nitrogen

    nitrogen.main(["--points", "1", "--threshold", "5e-3", "--output", str(tmp_path)])
    error, difference = map(float, re.findall(r"largest .*: (\S+)", capsys.readouterr().out))
    assert 0 < error < 1.6e-3 and difference < 1e-4
    assert (tmp_path / "nitrogen.png").stat().st_size > 10_000
