"""A model from its section, with the weights that it starts from and the preprocessing that suits both."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from ddp_suite.checking import annotated_with
from ddp_suite.data import Preprocessing, Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.targets import Target, find_target
from ddp_suite.models.weights import are_for_colour, load_weights, own_preprocessing
from ddp_suite.runs.config import Config
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import log
from ddp_suite.training.checkpoint import Checkpoint, Weights, find_checkpoint, load_any_weights

_OFFERED = ("num_classes", "in_channels", "image_size", "image_shape", "has_weights", "stored_architecture")
_PASS_NUM_CLASSES_ON = ("torchvision.", "timm.")
IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class ModelBuilder:
    target: Target
    architecture: str | None = None
    """What a run has stored of a model whose layers its config does not name."""

    @classmethod
    def of(cls, section: Config, architecture: str | None = None) -> "ModelBuilder":
        return cls(find_target("model", section, _OFFERED), architecture)

    @property
    def is_pretrained(self) -> bool:
        return bool(self.target.arguments.get("pretrained"))

    @property
    def can_skip_download(self) -> bool:
        """Whether a pretrained one can bring its preprocessing without its weights."""
        return "has_weights" in inspect.signature(self.target.function).parameters

    @property
    def _knows_its_head(self) -> bool:
        return self.can_skip_download and "num_classes" in annotated_with(self.target.function, type(None))

    def __call__(
        self, class_count: int | None, channels: int, shape: tuple[int, int] | None, has_weights: bool
    ) -> nn.Module:
        """With `has_weights` they come from a file, so nothing is downloaded.

        With no `class_count`, a pretrained model keeps its own head.
        """
        function = self.target.function
        arguments = dict(self.target.arguments)
        if class_count is None and not self._knows_its_head:
            class_count = arguments.get("num_classes", IMAGENET_CLASSES)
        if arguments.get("num_classes", class_count) != class_count:
            raise UserError(f"model.num_classes must be {class_count}, or left out: it comes from the data.")
        if has_weights and self.is_pretrained and not self.can_skip_download:
            arguments["pretrained"] = False
        parameters = inspect.signature(function).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        if takes_any and function.__module__.startswith(_PASS_NUM_CLASSES_ON):
            arguments["num_classes"] = class_count
        model = replace(self.target, arguments=arguments).instantiate(
            num_classes=class_count,
            in_channels=channels,
            image_size=min(shape) if shape else None,
            image_shape=shape,
            has_weights=has_weights,
            stored_architecture=self.architecture,
        )
        if not isinstance(model, nn.Module):
            raise UserError(f"model._target_ must return a torch.nn.Module, not {type(model).__name__}.")
        return model

    def to_fit(
        self, weights: Weights | None, class_count: int, preprocessing: Preprocessing
    ) -> tuple[nn.Module, Preprocessing]:
        """Grey images are taken as colour if these weights are for colour."""
        model = self(class_count, preprocessing.channels, preprocessing.shape, True)
        if weights and preprocessing.channels == 1 and are_for_colour(weights, model):
            return self(class_count, 3, preprocessing.shape, True), preprocessing.for_colour()
        return model, preprocessing


def starting_weights(job: Job) -> Checkpoint:
    """Empty without `weights`, and for a run that goes on."""
    path = None if job.has_checkpoint else job.config["weights"]
    return load_any_weights(find_checkpoint(Path(path))) if path else Checkpoint()


def refuse_unknown_order(source: Source, outputs: int, origin: object) -> None:
    """For a head that does not name its classes. `10` comes before `2` in torchvision's folders."""
    classes = source.classes
    if not source.account.guessed_order:
        return
    is_padded = len(set(map(len, classes))) == 1 and len(classes[0]) > 1
    lacks_some = outputs > max(10, len(classes)) and not is_padded
    if lacks_some or sorted(classes, key=int) != classes:
        raise UserError(
            f"{origin} does not name its outputs, and the classes are numbers. If they were in the order "
            "0, 1, 2, ..., add dataset.classes=numeric. If in the order 0, 1, 10, 11, 2, ..., as "
            "torchvision's ImageFolder has them, add dataset.classes=text."
        )


def initial_model(
    job: Job, build: ModelBuilder, data: DataBuilder, source: Source, found: Checkpoint
) -> tuple[nn.Module, Preprocessing]:
    """A resumed run's weights come later, from rank 0."""
    class_count = len(source.classes)
    if job.has_checkpoint:
        preprocessing = data.preprocessing(source, Preprocessing(**job.earlier["preprocessing"]), True)
        build = replace(build, architecture=job.earlier.get("architecture"))
        return build.to_fit(None, class_count, preprocessing)
    path = find_checkpoint(Path(job.config["weights"])) if job.config["weights"] else None
    stored = found.get("preprocessing")
    if stored:
        preprocessing = data.preprocessing(source, Preprocessing(**stored))
        model, preprocessing = build.to_fit(None, class_count, preprocessing)
    elif build.is_pretrained:  # It is built first, since it may bring its own preprocessing.
        model = build(class_count, 3, data.settings.shape, bool(path) and build.can_skip_download)
        preprocessing = data.preprocessing(source, own_preprocessing(model))
        if preprocessing.channels not in (1, 3):
            for_colour = model
            model = build(class_count, preprocessing.channels, preprocessing.shape, True)
            load_weights(model, for_colour.state_dict(), "the pretrained model")
    else:
        preprocessing = data.preprocessing(source, None)
        are_channels_fixed = data.settings.channels or preprocessing.from_dataset == "float"
        weights = None if are_channels_fixed else found.get("model")
        model, preprocessing = build.to_fit(weights, class_count, preprocessing)
    if not path:
        return model, preprocessing
    if not (stored or own_preprocessing(model) or data.settings.mean or preprocessing.from_dataset):
        log.warning(
            "%s does not say how its images were prepared, so size and normalisation come from the data. "
            "For a published model's own, add model.pretrained=true. Or set dataset.mean and the like.",
            path.name,
        )
    classes = (found["classes"], source.classes) if "classes" in found else None
    keeps_head = load_weights(model, found["model"], str(path), classes)
    if keeps_head and not classes:
        refuse_unknown_order(source, class_count, path)
    return model, preprocessing
