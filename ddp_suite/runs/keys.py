"""What a setting means beyond its own part of the job: for a resume, a sweep, a host and the command line.

A key that is not listed changes the results, must be the same on every rank, and is fixed once a run has
begun. A section's traits hold for all its keys. They stand here, and not on the dataclasses' fields, because
those need torch, and a command is read before torch is imported.
"""

from enum import Flag, auto


class Trait(Flag):
    FREE_ON_RESUME = auto()
    NO_EFFECT_ON_RESULTS = auto()
    """So a continued sweep takes a job that differs only in this for the same one."""
    KEPT_ON_RESUME = auto()
    """The run's value holds where a resume's command has none."""
    OF_EACH_HOST = auto()
    """A rank keeps its own value."""
    OF_RANK_ZERO = auto()
    """The other ranks' value does not count."""
    PATH = auto()
    """Typed as it is, whatever Hydra's grammar makes of its characters. `~` is expanded."""
    TEXT = auto()
    """Typed as it is."""
    NEVER_SECRET = auto()
    """A variable that only may be a secret, such as `RUN_KEY`, is none here."""


_FREE = Trait.FREE_ON_RESUME
_INCIDENTAL = Trait.FREE_ON_RESUME | Trait.NO_EFFECT_ON_RESULTS
_READING = _INCIDENTAL | Trait.KEPT_ON_RESUME
_PATH = Trait.PATH | Trait.NEVER_SECRET
_NAME = Trait.TEXT | Trait.NEVER_SECRET

_TRAITS = {
    "seed": Trait.NEVER_SECRET,
    "choices": _FREE | Trait.OF_RANK_ZERO | Trait.NEVER_SECRET,
    "resume": _PATH,
    "weights": _PATH | Trait.OF_EACH_HOST,
    "backend": _FREE,
    "backend.nproc": Trait.OF_RANK_ZERO,
    "backend.threads": Trait.OF_EACH_HOST,
    "backend.timeout": _INCIDENTAL,
    "backend.restarts": _INCIDENTAL,
    "backend.init_method": _INCIDENTAL | Trait.OF_EACH_HOST | Trait.TEXT,
    "sync": _FREE,
    "callbacks": _FREE,
    "model.num_classes": _FREE,  # It must be the data's.
    # The data's fingerprint tells whether these still give the same images, labels and classes.
    "dataset.root": _FREE | _PATH | Trait.OF_EACH_HOST,
    "dataset.mirrors": _FREE,
    "dataset.labels": _FREE | Trait.PATH,
    "dataset.columns": _FREE,
    "dataset.class_depth": _FREE,
    "dataset.classes": _READING,
    "dataset.duplicates": _READING,
    "dataset.groups": _READING,
    "dataset.split_files": _READING,
    "dataset.eval_as": _READING,
    "dataset.first_label": _READING,
    "dataset.label_separator": _READING | Trait.TEXT,
    "dataset.score_seen": _INCIDENTAL,
    "loader": _INCIDENTAL | Trait.OF_EACH_HOST | Trait.NEVER_SECRET,
    "loader.cache_dir": _PATH,
    "trainer": Trait.NEVER_SECRET,
    "trainer.epochs": _FREE,
    "trainer.max_steps": _FREE,
    "trainer.time_budget": _FREE,
    "trainer.step_budget": _FREE,
    "trainer.micro_batch_size": _FREE,
    "trainer.eval_batch_size": _FREE,
    "trainer.eval_every_epochs": _FREE,
    "trainer.log_every_steps": _FREE,
    "trainer.time_limit": _INCIDENTAL,
    "trainer.checkpoint_every_steps": _INCIDENTAL,
    "trainer.checkpoint_every_minutes": _INCIDENTAL,
    "mlflow": _INCIDENTAL | Trait.OF_RANK_ZERO,
    "mlflow.tracking_uri": Trait.TEXT,
    "mlflow.run_name": _NAME,
    "mlflow.experiment": _NAME,
    "mlflow.register_as": _NAME,
    "sweep": _INCIDENTAL,
    "hydra.run.dir": _PATH,
    "hydra.sweep.dir": _PATH,
    "hydra.sweep.subdir": Trait.NEVER_SECRET,
    # Of evaluate, predict and export:
    "checkpoint": _PATH | Trait.OF_EACH_HOST,
    "input": _PATH,
    "output": _PATH | Trait.OF_RANK_ZERO,
    "classes": Trait.NEVER_SECRET,
}


def keys_with(trait: Trait) -> tuple[str, ...]:
    return tuple(key for key, traits in _TRAITS.items() if trait in traits)


def has_trait(key: str, trait: Trait) -> bool:
    """Itself, or through a section that it is in."""
    parts = key.split(".")
    return any(trait in _TRAITS.get(".".join(parts[:end]), Trait(0)) for end in range(1, len(parts) + 1))
