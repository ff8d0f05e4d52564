"""An audit as two tables, and a page with the pictures."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from ddp_suite.data.labels import as_text
from ddp_suite.errors import counted
from ddp_suite.probing.audit import AllImages, Audit
from ddp_suite.reports.templates import rendered
from ddp_suite.runs.files import write_csv, write_file

FILES = ("suspects.csv", "duplicates.csv", "audit.html")
_MOST_SHOWN = 200
_SIDE = 160


def write_audit(audit: Audit, folder: Path, root: Path, backbone: str) -> None:
    places = audit.images.places
    classes = audit.images.data.classes
    labels = as_text(audit.images.labels, classes)
    suspects = audit.suspects.tolist()
    suggested = as_text(audit.opinions.suggested[suspects], classes)
    doubts = [(n, said, float(audit.opinions.doubt[n])) for n, said in zip(suspects, suggested, strict=True)]
    pairs = _pairs(audit)
    suspects_file, duplicates_file, page = (folder / name for name in FILES)
    rows = ([*places[sample], labels[sample], said, doubt] for sample, said, doubt in doubts)
    write_csv(suspects_file, [["split", "image", "label", "suggested", "score"], *rows])
    rows = ([*places[sample], *places[twin], similarity] for sample, twin, similarity in pairs)
    write_csv(duplicates_file, [["split", "image", "twin_split", "twin", "similarity"], *rows])

    def harmlessness(pair: tuple[int, int, float]) -> tuple[bool, bool]:
        return places[pair[0]][0] == places[pair[1]][0], labels[pair[0]] == labels[pair[1]]

    doubts = doubts[:_MOST_SHOWN]
    pairs = sorted(pairs, key=harmlessness)[:_MOST_SHOWN]
    examples = _examples(
        audit, labels, {name for sample, said, _ in doubts for name in (labels[sample], said)}
    )
    shown = [*suspects[:_MOST_SHOWN], *examples.values(), *(sample for pair in pairs for sample in pair[:2])]
    html = rendered(
        "audit.html",
        title=root.name,
        backbone=backbone,
        summary=summary(audit),
        places={n: (places[n][0], places[n][1].removeprefix(f"{root}/")) for n in shown},
        labels=labels,
        doubts=doubts,
        pairs=pairs,
        examples=examples,
        pictures=_pictures(audit.images, map(int, shown)),
        totals={"doubts": len(suspects), "pairs": len(audit.pairs.images)},
    )
    write_file(page, html)


def _pairs(audit: Audit) -> list[tuple[int, int, float]]:
    found = audit.pairs
    similarity = found.similarity.astype(float).round(4)
    return list(zip(found.images.tolist(), found.twins.tolist(), similarity.tolist(), strict=True))


def summary(audit: Audit) -> list[str]:
    places = audit.images.places
    labels = audit.images.labels
    pairs = _pairs(audit)
    across = sum(places[sample][0] != places[twin][0] for sample, twin, _ in pairs)
    unlike = sum(bool(np.any(labels[sample] != labels[twin])) for sample, twin, _ in pairs)
    doubt = audit.opinions.doubt
    lines = [
        f"Near duplicates: {counted(len(pairs), 'pair')}, {across} across splits and "
        f"{unlike} with unlike labels.",
        f"Suspect labels: {len(audit.suspects):,} of {len(labels):,}, "
        f"{(doubt[audit.suspects] >= 0.99).sum():,} of them with a score of 0.99 or more.",
    ]
    if unjudged := int(np.isnan(doubt).sum()):
        lines.append(f"Not judged: {counted(unjudged, 'image')}, whose class has no other to compare with.")
    return lines


def _examples(audit: Audit, labels: list[str], wanted: set[str]) -> dict[str, int]:
    """The least doubtful image of each class."""
    most_doubtful_first = np.argsort(audit.opinions.doubt, kind="stable")[::-1].tolist()
    return {labels[sample]: sample for sample in most_doubtful_first if labels[sample] in wanted}


def _pictures(images: AllImages, wanted: Iterable[int]) -> dict[int, str]:
    """As JPEG in base64. Of many bands, the first three."""
    samples = np.array(sorted(set(wanted)), np.int64)
    pictures = (picture for batch in images.pictures(samples, _SIDE, "pad") for picture in batch)
    found = {}
    for sample, picture in zip(samples.tolist(), pictures, strict=True):
        pixels = picture[:3].permute(1, 2, 0) if len(picture) >= 3 else picture[0]
        Image.fromarray(pixels.numpy()).save(file := io.BytesIO(), "JPEG", quality=85)
        found[sample] = base64.b64encode(file.getvalue()).decode()
    return found
