"""MNIST and CIFAR in each form that people have them, and downloads from a server on loopback."""

import gzip
import hashlib
import http.server
import pickle
import struct
import tarfile
import threading
from collections import Counter

import kit
import numpy as np
import pytest
import torch
from harness import QUIET, Run, free_port
from sklearn.datasets import load_digits

from ddp_suite import data
from ddp_suite.errors import UserError

NAMES = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]
GREY = np.random.RandomState(0).randint(0, 256, (30, 28, 28), dtype=np.uint8)
COLOUR = np.random.RandomState(1).randint(0, 256, (12, 32, 32, 3), dtype=np.uint8)
LABELS = (np.arange(30) % 10).astype(np.uint8)


def idx_files():
    arrays = (GREY[:20], LABELS[:20], GREY[20:], LABELS[20:])
    headers = (struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) for array in arrays)
    return {
        name: header + array.tobytes() for name, header, array in zip(NAMES, headers, arrays, strict=True)
    }


def check(source, pixels, train):
    for images, part in ((source.train, slice(train)), (source.test, slice(train, len(pixels)))):
        assert np.array_equal(images.pixels.squeeze(-1), pixels[part])
        assert images.labels.tolist() == LABELS[part].tolist()


def test_digits_are_scikit_learns_with_a_stratified_fifth_as_test():
    source, original = data.digits(), load_digits()
    assert (len(source.train), len(source.test), source.train.pixels.shape[1:]) == (1438, 359, (28, 28, 1))
    counts = np.bincount(original.target)
    assert (np.bincount(source.train.labels) + np.bincount(source.test.labels) == counts).all()
    assert abs(np.bincount(source.test.labels) - counts / 5).max() < 1
    shrunk = torch.nn.functional.interpolate(source.test.pixels.permute(0, 3, 1, 2) / 16, 8, mode="area")
    nearest = torch.cdist(shrunk.flatten(1), torch.tensor(original.data).float()).argmin(1)
    assert (original.target[nearest] == source.test.labels).mean() > 0.98


@pytest.mark.parametrize("place", [".", "mnist", "MNIST/raw"])
@pytest.mark.parametrize("form", ["plain", "gzipped", "unzipped by a browser"])
def test_idx_files_in_place(tmp_path, place, form):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    for name, content in idx_files().items():
        file = tmp_path / place / (name if form == "plain" else f"{name}.gz")
        file.write_bytes(gzip.compress(content) if form == "gzipped" else content)
    before = sorted(tmp_path.rglob("*"))
    check(data.mnist(tmp_path, checksums=["other"] * 4), GREY, 20)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_damaged_idx_file_is_named(tmp_path):
    for name, content in idx_files().items():
        (tmp_path / name).write_bytes(content[:-1] if name == NAMES[2] else content)
    with pytest.raises(UserError, match=f"{NAMES[2]} is damaged"):
        data.fashion_mnist(tmp_path)


def write_cifar(root, classes, form):
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if classes == 10 else ["train", "test"]
    kind = ("batches-bin", "batches-py") if classes == 10 else ("binary", "python")
    folder = root / f"cifar-{classes}-{kind[form != 'binary']}"
    folder.mkdir(parents=True)
    for name, part in zip(names, [*np.split(np.arange(10), len(names) - 1), np.arange(10, 12)], strict=True):
        rows, labels = COLOUR[part].transpose(0, 3, 1, 2).reshape(len(part), -1), LABELS[part]
        if form == "binary":
            coarse = [np.full(len(part), 19, np.uint8)] * (classes == 100)
            (folder / f"{name}.bin").write_bytes(np.column_stack([*coarse, labels, rows]).tobytes())
        else:
            batch = {b"data": rows, b"labels" if classes == 10 else b"fine_labels": labels.tolist()}
            (folder / name).write_bytes(pickle.dumps(batch, protocol=int(form[-1])))
    return folder


def archive(folder, path):
    with tarfile.open(path, "w:gz") as file:
        file.add(folder, folder.name)
    return path


@pytest.mark.parametrize("form", ["pickle 2", "pickle 5", "binary"])
@pytest.mark.parametrize(("load", "classes"), [(data.cifar10, 10), (data.cifar100, 100)])
def test_cifar_in_place(tmp_path, load, classes, form):
    folder = write_cifar(tmp_path / "unpacked", classes, form)
    packed = archive(
        folder, tmp_path / f"cifar-{classes}-{'binary' if form == 'binary' else 'python'}.tar.gz"
    )
    for root in (folder, folder.parent, tmp_path, packed):
        source = load(root, checksum="other")
        check(source, COLOUR, 10)
        assert len(source.classes) == classes


def test_a_missing_cifar_batch_is_named(tmp_path):
    (write_cifar(tmp_path, 10, "pickle 4") / "test_batch").unlink()
    with pytest.raises(UserError, match="lacks 'test_batch'"):
        data.cifar10(tmp_path)


def test_a_pickle_runs_no_code(tmp_path):
    folder, marker = write_cifar(tmp_path, 10, "pickle 4"), tmp_path / "ran"
    (folder / "data_batch_3").write_bytes(pickle.dumps({"data": kit.RunsCodeWhenUnpickled(marker)}))
    with pytest.raises(UserError, match=r"data_batch_3: it asks to run posix\.mkdir"):
        data.cifar10(tmp_path)
    assert not marker.exists()


@pytest.fixture
def server():
    """Serves `files` under /good, with other bytes under /wrong, and cut off half way under /cut."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, kind, name = self.path.split("/")
            server.requests[self.path] += 1
            if kind == "gone":
                return self.send_error(404)
            content = server.files[name]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write({"good": content, "wrong": content[::-1], "cut": content[:9]}[kind])

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {f"{name}.gz": gzip.compress(content) for name, content in idx_files().items()}
    server.checksums = [hashlib.md5(content).hexdigest() for content in server.files.values()]
    server.requests, server.url = Counter(), f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_download_passes_over_bad_mirrors(tmp_path, server, capsys):
    mirrors = [
        f"http://127.0.0.1:{free_port()}",
        *(f"{server.url}/{k}" for k in ("gone", "wrong", "cut", "good")),
    ]
    check(data.mnist(tmp_path, mirrors, server.checksums), GREY, 20)
    assert f"{NAMES[0]}.gz: 100%" in capsys.readouterr().err
    server.requests.clear()
    data.mnist(tmp_path, mirrors, server.checksums)
    assert not server.requests


def test_cifar_downloads_its_archive(tmp_path, server):
    content = archive(
        write_cifar(tmp_path / "origin", 10, "pickle 2"), tmp_path / "origin/packed"
    ).read_bytes()
    server.files["cifar-10-python.tar.gz"] = content
    check(
        data.cifar10(tmp_path / "new", [f"{server.url}/good"], hashlib.md5(content).hexdigest()), COLOUR, 10
    )


def test_a_failed_download_leaves_no_file(tmp_path, server):
    with pytest.raises(UserError, match="MD5 checksum is"):
        data.mnist(tmp_path, [f"{server.url}/wrong", f"{server.url}/cut"], server.checksums)
    assert [path.name for path in tmp_path.rglob("*idx*")] == []


@pytest.mark.slow
def test_jobs_that_start_together_download_once(shell, server):
    source = [
        f"dataset.mirrors=[{server.url}/good]",
        f"dataset.checksums={server.checksums}",
        "dataset=mnist",
    ]
    jobs = [shell.start("train", *QUIET, *source, "trainer.epochs=1", f"hydra.run.dir={n}") for n in "ab"]
    for job, name in zip(jobs, "ab", strict=True):
        job.wait()
        assert Run(shell.folder / name).result["test"]["count"] == 10
    assert set(server.requests.values()) == {2}  # One look at the mirror, and one download.


@pytest.mark.slow
def test_with_no_network_the_error_says_which_files_to_put_where(shell):
    output = shell.refuse(
        "train", *QUIET, "dataset=mnist", f"dataset.mirrors=[http://127.0.0.1:{free_port()}]"
    )
    assert f"Put {', '.join(f'{name}.gz' for name in NAMES)} into {shell.folder / 'data/mnist'}" in output
