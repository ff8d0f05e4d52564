"""Data, models and callbacks that tests plug in through `_target_`, as a user would."""

import multiprocessing
import os
import resource
import signal
import time
import traceback
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import psutil
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from ddp_suite.callbacks import Callback, Checkpoints, Monitoring, Plots, passive
from ddp_suite.data import ArrayImages, CropFlip, Preprocessing, Source
from ddp_suite.errors import UserError
from ddp_suite.tasks import Classification, Task


def pattern_images(count, seed, classes=3, size=8):
    """Each class has a fixed pattern, under much noise."""
    templates = np.random.RandomState(0).randint(0, 128, (classes, size, size, 3))
    labels = np.arange(count) % classes
    noise = np.random.RandomState(seed).randint(0, 128, (count, size, size, 3))
    return (templates[labels] + noise).astype(np.uint8), labels


def patterns(train=50, val=11, test=13, classes=3, size=8, salt=0, mislabel_val=False):
    def images(count, seed, shift=0):
        pixels, labels = pattern_images(count, seed + salt, classes, size)
        return ArrayImages(pixels, (labels + shift) % classes)

    return Source(
        [f"class{number}" for number in range(classes)],
        images(train, 1),
        images(val, 2, shift=int(mislabel_val)),
        images(test, 3),
        Preprocessing(size, (0.5,) * 3, (0.25,) * 3),
    )


def patterns_to_enlarge():
    """Black and white, where bicubic overshoots."""
    pixels, labels = pattern_images(50, 1)
    preprocessing = Preprocessing(20, (0.5,) * 3, (0.25,) * 3, 0.9, "bicubic")
    return Source(range(3), ArrayImages((pixels > 127) * np.uint8(255), labels), preprocessing=preprocessing)


def float_patterns():
    pixels, labels = pattern_images(50, 1)
    return torch.utils.data.TensorDataset(normalised(pixels), torch.from_numpy(labels))


def patterns_from_environment():
    return patterns(salt=int(os.environ.get("KIT_SALT", 0)))


def counted_patterns():
    with Path("reads.txt").open("a") as file:
        file.write("read\n")
    return patterns()


def normalised(pixels):
    return (torch.as_tensor(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def write_photos(folder, per_class=6, classes=COLOURS, size=(20, 16), seed=0):
    """Class folders of noisy, coloured PNG files, all with different names."""
    generator = np.random.RandomState(seed)
    for name, colour in classes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            pixels = (np.array(colour) + generator.randint(-30, 30, (size[1], size[0], 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{name}_{seed}_{number}.png")
    return folder


class PlainNet(nn.Sequential):
    """No BatchNorm and no dropout, so how a batch is cut cannot matter. Its start ignores the seed."""

    def __init__(self, num_classes=3, image_size=8):
        layers = [nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 4, 1), nn.Flatten()]
        super().__init__(*layers, nn.Linear(4 * image_size**2, num_classes))
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1, generator=generator)

    def no_weight_decay(self):
        return os.environ.get("KIT_UNDECAYED", "").split()


class SlowUntilResumed(PlainNet):
    """So that a budget which no busy machine would use up comes to few steps."""

    def forward(self, images):
        time.sleep(0 if Path("troubled").exists() else 0.15)
        return super().forward(images)


class MeanColour(nn.Sequential):
    def __init__(self, num_classes=3):
        super().__init__(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


class SmallBackbone(nn.Sequential):
    """Its weights ignore the seed, as a pretrained one's do."""

    def __init__(self, num_classes=3, pooling="Avg"):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            layers = [
                nn.Conv2d(3, 16, 3),
                nn.BatchNorm2d(16),
                nn.ReLU(),
                getattr(nn, f"Adaptive{pooling}Pool2d")(2),
            ]
        super().__init__(*layers, nn.Flatten(), nn.Linear(64, num_classes))


def write_pictures(folder, per_class, classes=3, seed=0, size=48, noise=60):
    """Class folders of smooth pictures: each its own, around its class's."""
    templates = np.random.RandomState(0).randint(60, 196, (classes, 2, 2, 3)).repeat(3, 1).repeat(3, 2)
    generator = np.random.RandomState(seed + 1)
    for label, template in enumerate(templates):
        (folder / f"c{label}").mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            coarse = (
                (template + generator.randint(-noise, noise, template.shape)).clip(0, 255).astype(np.uint8)
            )
            picture = Image.fromarray(coarse).resize((size + 8, size), Image.Resampling.BICUBIC)
            picture.save(folder / f"c{label}" / f"{label}_{seed}_{number}.png")
    return folder


def write_transformer(
    folder, kind="vit", processor="ViTImageProcessor", preparing=None, headless=False, **config
):
    """A tiny model with random weights, as `save_pretrained` leaves it."""
    import transformers

    if kind in ("vit", "vit_mae", "dinov2"):
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        config = sizes | {"image_size": 16, "patch_size": 4, "initializer_range": 0.2} | config
    auto = transformers.AutoModel if headless else transformers.AutoModelForImageClassification
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **config)).eval()
    model.save_pretrained(folder)
    getattr(transformers, processor)(**preparing or {"size": 16}).save_pretrained(folder)
    return model


class PartlyUnusedNet(PlainNet):
    def __init__(self, num_classes=3, image_size=8):
        super().__init__(num_classes, image_size)
        self.spare = nn.Parameter(torch.zeros(3))

    def forward(self, images):
        """No trial on two images shows that the others leave it out."""
        return super().forward(images) + (0 * self.spare if len(images) == 2 else 0)


class NetWithAuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = PlainNet(), PlainNet()

    def forward(self, images):
        return (self.main(images), self.auxiliary(images)) if self.training else self.main(images)


def takes_anything(**settings):
    return nn.Linear(1, 1, **settings)


class FrozenNet(PlainNet):
    def __init__(self):
        super().__init__()
        self[0].requires_grad_(False)


class WrappingNet(PlainNet):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, images):
        parts = {"logits": super().forward(images), "features": images.flatten(1)}
        return {"tuple": tuple(parts.values()), "dict": parts, "object": SimpleNamespace(**parts)}[self.form]


class TemperedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits, targets):
        return functional.cross_entropy(logits * self.scale, targets)


class SquaredError(Task):
    main_metric = "margin"

    def _errors(self, logits, targets):
        return (logits - functional.one_hot(targets, len(self.classes))).square().sum(dim=1)

    def training_step(self, model, batch):
        return {"loss": self._errors(self.logits(model(batch.images)), batch.targets)}

    def evaluation_step(self, logits, targets):
        return self._errors(logits, targets).sum(), {"own": logits.gather(1, targets[:, None])}

    def score(self, predictions, targets):
        return {"margin": predictions["own"].mean()}

    def higher_is_better(self):
        return {"loss": False, "margin": True}


class LogsOddNames(Classification):
    def training_step(self, model, batch):
        values = super().training_step(model, batch)
        return values | dict.fromkeys(("acc@1", "aux/loss", "a//b"), values["accuracy"])


@dataclass
class Unfreeze(Callback):
    every_rank: bool = True

    def on_step(self, trainer):
        if trainer.step == 1:
            thawed = trainer.model[0].requires_grad_()
            trainer.optimizer.add_param_group({"params": thawed.parameters(), "lr": 0.2})


class NoPlots(Plots):
    def on_end(self, trainer, result):
        pass


class FailsAtTheEnd(Callback):
    def on_end(self, trainer, result):
        raise ConnectionError("the notice was not sent")


@dataclass
class Spy(CropFlip):
    """Writes down each sample that is trained on, with a digest of its augmented pixels."""

    def geometry(self, pictures, draws, preprocessing):
        stack = super().geometry(pictures, draws, preprocessing)
        with Path(f"seen-{os.getpid()}.txt").open("a") as file:
            for sample, picture in zip(draws.samples, stack, strict=True):
                file.write(f"{draws.epoch} {sample} {zlib.crc32(picture.contiguous().numpy().tobytes())}\n")
        return stack


def take_seen(folder):
    files = list(folder.glob("seen-*.txt"))
    seen = sorted(tuple(map(int, line.split())) for file in files for line in file.read_text().splitlines())
    for file in files:
        file.unlink()
    return seen


class SaveEachRank(Callback):
    every_rank = True

    def on_training_end(self, trainer):
        parameters = {name: value.detach().cpu() for name, value in trainer.model.named_parameters()}
        torch.save(parameters, f"rank-{trainer.rank}.pt")
        Path(f"cpus-{os.getpid()}.txt").write_text(str(sorted(os.sched_getaffinity(0))))


@dataclass
class Trouble(Callback):
    every_rank = True

    action: str
    step: int
    rank: int = 0

    def on_step(self, trainer):
        if trainer.rank != self.rank or trainer.step < self.step:
            return
        if self.action == "crawl":
            time.sleep(0.05)
        if Path("troubled").exists():
            return
        (draft := Path(f".troubled-{os.getpid()}")).write_text(str(os.getpid()))
        draft.replace("troubled")  # A test reads it as soon as it exists.
        if self.action.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.action))
        elif self.action.startswith("worker_"):
            training = min(multiprocessing.active_children(), key=lambda worker: worker._identity)
            os.kill(training.pid, getattr(signal, self.action[7:]))
        elif self.action == "poll":
            while True:
                time.sleep(0.1)
        elif self.action == "raise":
            raise ZeroDivisionError("the trouble that came first")
        elif self.action == "refuse":
            raise UserError("a file is broken")
        elif self.action == "save":
            trainer.save_weights("mid.pt")
        elif self.action == "request_stop":
            trainer.request_stop()
        elif self.action == "hang":
            time.sleep(600)
        elif self.action == "pause":
            while not Path("go-on").exists():
                time.sleep(0.02)
        elif self.action == "allocate":
            torch.empty(2**60, dtype=torch.uint8)
        elif self.action == "poison":
            next(trainer.model.parameters()).data.fill_(float("nan"))
        elif self.action == "fill_disk":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@dataclass
class PrefersStep(Checkpoints):
    """A score at this step is the best, and otherwise the earliest."""

    step: int = 0

    def _rank(self, trainer, record):
        return super()._rank(trainer, record) and (record["step"] == self.step, -record["step"])


class AlwaysFails(Callback):
    def on_step(self, trainer):
        raise ZeroDivisionError("at every step")

    def on_end(self, trainer, result):
        with Path("endings.txt").open("a") as file:
            file.write(f"{result['status']}\n")


@dataclass
class Crawl(Callback):
    """Slows the run down until the file `hurry` is there."""

    def on_step(self, trainer):
        time.sleep(0 if Path("hurry").exists() else 0.2)


def slow_patterns(seconds, how):
    """As a download or a long first pass would be, on rank 0. `sleep` stands for a hang."""
    seconds += int(os.environ.get("KIT_SECONDS", 0))
    deadline = time.monotonic() + (seconds if os.environ.get("RANK", "0") == "0" else 0)
    while time.monotonic() < deadline:
        if how == "write":
            Path("download.partial").write_text("a little")
        time.sleep({"write": 0.3, "sleep": 600, "compute": 0}[how])
    return patterns()


def patterns_behind_a_frozen_lock(lock):
    if os.environ["RANK"] == "0":
        while not Path(lock).exists():
            time.sleep(0.05)
        time.sleep(0.5)
    with filelock.FileLock(lock):
        os.kill(os.getpid(), signal.SIGSTOP)


class FirstWorkerHangsAtBirth(Callback):
    def on_start(self, trainer):
        def hang_once():
            if not Path("hung").exists():
                Path("hung").touch()
                time.sleep(600)

        os.register_at_fork(after_in_child=hang_once)


class SlowToScore(PlainNet):
    def forward(self, images):
        time.sleep(0 if self.training else 0.5)
        return super().forward(images)


class RunsCodeWhenUnpickled:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


class SaysMemory(Callback):
    def on_end(self, trainer, result):
        memory = psutil.Process().memory_info()
        print(f"Holding {(memory.rss - memory.shared) / 2**20} MiB", flush=True)


class PicksTheFirst(Monitoring):
    monitor = "val_loss"
    picks_best = True

    @passive
    def on_record(self, trainer, record):
        if record["kind"] == "epoch" and trainer.best_step is None:
            trainer.save_weights("best", record)


class NotesItsCallers(Callback):
    def on_start(self, trainer):
        frames = [frame for frame, _ in traceback.walk_stack(None)]
        ours = [frame for frame in reversed(frames) if frame.f_globals["__name__"].startswith("ddp_suite.")]
        places = [f"{frame.f_globals['__name__']}:{frame.f_code.co_name}" for frame in ours]
        Path("callers.txt").write_text("\n".join(places))
