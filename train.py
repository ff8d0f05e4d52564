"""Train an image classifier. `python train.py --help` lists the options."""

import sys

from ddp_suite.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
