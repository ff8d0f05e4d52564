"""What a user may have meant by a key that does not exist."""

import difflib
import re

from ddp_suite.errors import some, suggest
from ddp_suite.jobs.config.search_path import GROUPS
from ddp_suite.runs.config import Config, flatten

_OTHER_TOOLS_KEYS = {
    **dict.fromkeys(("gpus", "devices", "num_gpus", "world_size"), "Did you mean backend.nproc?"),
    **dict.fromkeys(
        ("checkpoint", "ckpt_path"), "weights=FILE starts from a file. resume=RUN_DIR continues a run."
    ),
    **dict.fromkeys(("num_classes", "in_channels"), "It comes from the data."),
}


def unknown_key(key: str, config: Config) -> str:
    section, _, last = key.rpartition(".")
    known = [name for name in flatten(config) if not re.search("^choices|_target_$", name)]
    same_end = [name for name in known if name.endswith(f".{last}") and not name.startswith("callbacks")]
    siblings = [name for name in known if name.startswith(f"{section}.")]
    if "trainer" in config and last in _OTHER_TOOLS_KEYS:
        hint = _OTHER_TOOLS_KEYS[last]
    elif same_end:
        hint = f"Did you mean {same_end[0]}?"
    elif siblings:
        nearest = difflib.get_close_matches(
            last, [name.removeprefix(f"{section}.") for name in siblings], n=1
        )
        hint = f"Did you mean {section}.{nearest[0]}?" if nearest else f"Known: {some(siblings, 25)}."
        hint += f" If its _target_ takes it, write +{key}=..." * (section in GROUPS)
    else:
        tops = [name for name in config if name not in ("choices", "hydra")]
        hint = suggest(key, tops if not section or not difflib.get_close_matches(key, known) else known)
    return f"There is no setting {key}. {hint}"
