"""`experiment=probe` beside a plain script, and again on its cached features. Each is a whole command.

python benchmarks/probing.py ROOT NAME...

ROOT has the class folders of train, val and test.
"""

import argparse
import tempfile
import time
from pathlib import Path

from sides import HERE, ddp_suite, python, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder for the last round's features")
    given = parser.parse_args()
    root = given.root.absolute()
    for name in given.names:
        seconds: dict[str, list[float]] = {"script": [], "first": [], "second": []}
        for number in range(1, given.rounds + 1):
            with tempfile.TemporaryDirectory() as scratch:
                cache = given.keep.absolute() if given.keep and number == given.rounds else scratch
                job = [
                    "experiment=probe",
                    f"model.name={name}",
                    f"dataset.root={root}",
                    f"loader.cache_dir={cache}",
                ]
                for side, own in seconds.items():
                    began = time.monotonic()
                    if side == "script":
                        accuracy = float(python(HERE / "plain_probe.py", root, name).split()[-1])
                    else:
                        accuracy = ddp_suite("train", *job)["test"]["accuracy"]
                    own.append(time.monotonic() - began)
                    print(f"{name}, {side}: {own[-1]:.1f} s, test accuracy {accuracy:.2%}", flush=True)
        report(f"{name}, our time over the script's", seconds["first"], seconds["script"], unit="s")
        report(f"{name}, the first probe's over the second's", seconds["first"], seconds["second"], unit="s")


if __name__ == "__main__":
    main()
