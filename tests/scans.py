"""Noise with labels that cannot be learnt, in each layout of users. An image shows its number."""

import io
import json
import shutil
import tarfile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ddp_suite import data
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.settings import DatasetSettings, LoaderSettings

COLOUR = data.Preprocessing(4, (0,) * 3, (1,) * 3)


class Scan(NamedTuple):
    number: int
    """Copies share it."""
    label: str
    patient: str = ""
    split: str = "train"


def pixels(number):
    found = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
    found[0, 0, :2] = divmod(number, 256)
    return found


def encoded(number, kind="bmp"):
    Image.fromarray(pixels(number)).save(content := io.BytesIO(), kind)
    return content.getvalue()


def numbers_in(images):
    pictures = images.read(np.arange(len(images)), COLOUR)
    return [256 * int(picture[0, 0, 0]) + int(picture[0, 0, 1]) for picture in pictures]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def class_folders(root, scans):
    for n, scan in enumerate(scans):
        save(root / scan.split / scan.label / scan.patient / f"{n}.bmp", encoded(scan.number))
    return lambda: data.folder(root)


def zipped(root, scans):
    class_folders(root, scans)
    archive = shutil.make_archive(root, "zip", root)
    return lambda: data.folder(archive)


def _table(root, scans, header, cells):
    for n, scan in enumerate(scans):
        save(root / f"images/{n}.bmp", encoded(scan.number))
    save(root / "labels.csv", "\n".join([header, *(f"{n}.bmp,{cells(s)}" for n, s in enumerate(scans))]))
    return lambda: data.folder(root)


def table(root, scans):
    return _table(root, scans, "file,label,Patient ID,split", lambda s: f"{s.label},{s.patient},{s.split}")


def table_and_lists(root, scans):
    for split in {scan.split for scan in scans} - {"train"}:
        save(
            root / f"{split}_list.txt", "\n".join(f"{n}.bmp" for n, s in enumerate(scans) if s.split == split)
        )
    return _table(root, scans, "file,label,subject", lambda s: f"{s.label},{s.patient}")


def shards(root, scans):
    root.mkdir(parents=True)
    for split in {scan.split for scan in scans}:
        with tarfile.open(root / f"{split}-0.tar", "w") as tar:
            for n, scan in enumerate(scans):
                fields = json.dumps({"label": scan.label, "patient_id": scan.patient}).encode()
                for suffix, content in {"bmp": encoded(scan.number), "json": fields}.items():
                    member = tarfile.TarInfo(f"{n}.{suffix}")
                    member.size = len(content)
                    if scan.split == split:
                        tar.addfile(member, io.BytesIO(content))
    return lambda: data.webdataset(root)


def parquet(root, scans):
    root.mkdir(parents=True)
    numbers, labels, patients, splits = zip(*scans, strict=True)
    columns = {"image": list(map(encoded, numbers)), "label": labels, "case_id": patients, "split": splits}
    pq.write_table(pa.table(columns), root / "all.parquet")
    return lambda: data.parquet(root)


def arrays(root, scans):
    root.mkdir(parents=True)
    named = {}
    for split in {scan.split for scan in scans}:
        numbers, labels, patients, _ = zip(*(scan for scan in scans if scan.split == split), strict=True)
        own = {"images": list(map(pixels, numbers)), "labels": labels, "patient_ids": patients}
        named |= {f"{split}_{name}": np.array(values) for name, values in own.items()}
    np.savez(root / "all.npz", **named)
    return lambda: data.arrays(root)


LAYOUTS = [class_folders, zipped, table, table_and_lists, shards, parquet, arrays]


def builder(read, **settings):
    return DataBuilder(lambda _: read(), "scans", DatasetSettings(**settings), LoaderSettings())


def sides(source):
    return {split: numbers_in(images) for split, images in source.splits().items()}
