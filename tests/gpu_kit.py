"""Models and callbacks for the tests of the GPU path and of `verify`, plugged in through `_target_`."""

import os
import pkgutil
import resource
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from kit import PlainNet
from torch import nn
from torch.nn import functional

from ddp_suite.backends import CpuGloo
from ddp_suite.backends.collectives import Collectives
from ddp_suite.callbacks import Callback
from ddp_suite.data import CropFlip
from ddp_suite.launch.address import listen
from ddp_suite.launch.rendezvous import Rendezvous
from ddp_suite.training import AllReduceSync


def normed_net():
    """BatchNorm as torch has it, as timm has it with an activation inside, and frozen by a hook."""
    from timm.layers import BatchNormAct2d

    frozen = nn.BatchNorm2d(4)
    frozen.register_forward_pre_hook(_in_evaluation_mode)
    norms = [nn.BatchNorm2d(4), BatchNormAct2d(4), frozen]
    layers = [layer for norm in norms for layer in (nn.Conv2d(4, 4, 3, padding=1, bias=False), norm)]
    return nn.Sequential(nn.Conv2d(3, 4, 1), *layers, nn.Flatten(), nn.Linear(4 * 64, 3))


def _in_evaluation_mode(layer, inputs):
    layer.training = False


class _DoublingNorm(nn.BatchNorm2d):
    def forward(self, maps):
        return 2 * super().forward(maps)


def net_with_its_own_norm():
    return nn.Sequential(_DoublingNorm(3), nn.Flatten(), nn.Linear(3 * 64, 3))


def net_that_notes_its_graphs():
    """A compiler that changes nothing, and writes down the mode and the batch size of each graph."""

    def note(graph, inputs, mode=None):
        images = next(
            value for value in inputs if isinstance(value, torch.Tensor) and value.shape[1:] == (3, 8, 8)
        )
        is_general = any(isinstance(value, torch.SymInt) for value in inputs)
        with Path(f"graphs-{torch.distributed.get_rank()}.txt").open("a") as file:
            file.write(f"{mode} {'any' if is_general else len(images)}\n")
        return graph

    torch.compile = partial(torch.compile, backend=note)
    return nn.Sequential(*PlainNet())


def pooled_like_vgg():
    """To more rows than it has, and to columns that overlap."""
    return nn.Sequential(nn.Conv2d(3, 2, 4), nn.AdaptiveAvgPool2d((7, 3)), nn.Flatten(), nn.Linear(42, 3))


def narrow_normed_net():
    """The first layer's gradient is a sum of terms that cancel."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.2), nn.Flatten(), nn.Linear(8 * 26**2, 10)
    )


def hungry_net():
    """Few weights, and 256 KiB in each of an image's maps."""
    layers = [nn.Upsample(64), nn.Conv2d(3, 16, 1), nn.Tanh(), nn.Conv2d(16, 16, 1), nn.Tanh()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))


def with_little_memory(**settings):
    """As under `ulimit -v`, with 400 MiB to spare."""
    most = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 400 * 2**20, most))
    return CpuGloo(**settings)


def on_two_sockets(kind, **settings):
    """The NUMA nodes are those in the folder `sys`."""
    from ddp_suite.launch import numa

    numa.SYSFS = Path("sys").absolute()
    return pkgutil.resolve_name(kind)(**settings)


def with_a_group_of_one(kind, **settings):
    """A lone rank has no process group, so one GPU would never start NCCL or oneCCL."""
    backend = pkgutil.resolve_name(kind)(**settings)
    start = backend.start
    backend.start = lambda placement, _: start(
        placement, Rendezvous(placement, "env://", 60, listen(placement))
    )
    return backend


class NotesCollectives(Callback):
    """Those that reach the device's own library."""

    def on_start(self, trainer):
        self.names = set()
        for name in ("start_sum", "broadcast", "all_to_all", "all_gather"):
            setattr(Collectives, name, self._noting(name, getattr(Collectives, name)))

    def _noting(self, name, call):
        return lambda *arguments: self.names.add(name) or call(*arguments)

    def on_end(self, trainer, result):
        Path("collectives.txt").write_text(" ".join(sorted(self.names)))


class NotesListeners(Callback):
    every_rank = True

    def on_step(self, trainer):
        hosts = {each.laddr.ip for each in psutil.Process().connections("tcp") if each.status == "LISTEN"}
        Path(f"listeners-{trainer.rank}").write_text(" ".join(sorted(hosts)))


def has_closed_two_epochs(trainer):
    return (trainer.folder / "metrics.jsonl").read_text().count('"kind": "epoch"') > 1


class SlowDisk(Callback):
    """Holds every checkpoint after the first until that step. Notes the order in which they then land."""

    def __init__(self, until_step, fails=False):
        self._until_step, self._fails = until_step, fails

    def on_start(self, trainer):
        replace = os.replace

        def held_replace(source, target):
            if Path(source).suffix == ".partial" and Path(target).suffix == ".pt":
                while has_closed_two_epochs(trainer) and trainer.step < self._until_step:
                    time.sleep(0.01)
                if self._fails and has_closed_two_epochs(trainer):
                    raise OSError(28, os.strerror(28))
                with Path("landed.txt").open("a") as file:
                    file.write(f"{Path(target).stem} {torch.load(source)['step']}\n")
            replace(source, target)

        Path.replace = held_replace


class NotesCpus(Callback):
    every_rank = True

    def __init__(self, of_all_threads=False):
        self.of_all = of_all_threads

    def on_start(self, trainer):
        threads = [thread.id for thread in psutil.Process().threads()] if self.of_all else [0]
        Path(f"cpus-{trainer.rank}").write_text(str(set().union(*map(os.sched_getaffinity, threads))))


class NotesWorkers(Callback):
    def on_record(self, trainer, record):
        if record["kind"] == "epoch":
            with Path("workers.txt").open("a") as file:
                file.write(f"{sorted(child.pid for child in torch.multiprocessing.active_children())}\n")


def _is_rank_one():
    return torch.distributed.is_initialized() and torch.distributed.get_rank() == 1


class _Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, maps):
        if self.fault == "forward" and (maps.device.type != "cpu" or torch.is_autocast_enabled("cpu")):
            return maps.tanh() * 1.1
        if self.fault == "backward" and _is_rank_one():
            maps = 1.5 * maps - 0.5 * maps.detach()
        if self.fault == "faint":
            return maps * 1e-6
        if self.fault == "noise" and self.training:
            maps = maps + torch.randn_like(maps)
        return functional.dropout(maps.tanh(), 0.5, self.training)


def faulty_net(fault):
    net = PlainNet()
    net[1] = _Faulty(fault)
    return net


class _NormThatForgetsItsStatistics(nn.BatchNorm2d):
    def forward(self, maps):
        if not _is_rank_one():
            return super().forward(maps)
        variance, mean = torch.var_mean(maps.detach().float(), (0, 2, 3), correction=0)
        return functional.batch_norm(maps, mean, variance, self.weight, self.bias)


def net_with_a_faulty_norm():
    """On rank 1 the backward pass takes the batch's statistics for constants."""
    net = narrow_normed_net()
    net[1] = _NormThatForgetsItsStatistics(8)
    return net


class SumWithoutRankOne(AllReduceSync):
    def finish(self):
        for gradient in self.gradients() if _is_rank_one() else ():
            gradient.zero_()
        super().finish()


class SumThatDriftsOnRankOne(AllReduceSync):
    def finish(self):
        super().finish()
        if _is_rank_one():
            self.gradients()[-1].mul_(1.01)


class SgdThatFusesWrongly(torch.optim.SGD):
    def __init__(self, params, lr, momentum, nesterov, weight_decay, fused=None):
        super().__init__(params, lr, 0.5 if fused else momentum, 0, weight_decay, nesterov, fused=fused)


class CropThatDiffersOnRankOne(CropFlip):
    def geometry(self, pictures, draws, preprocessing):
        stack = super().geometry(pictures, draws, preprocessing)
        return stack.flip(1) if _is_rank_one() else stack
