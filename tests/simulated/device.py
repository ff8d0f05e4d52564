"""What `torch.cuda` is to a GPU, and the simulated one's memory.

Its tensors are plain ones whose bytes lie on the host, so autograd, DDP and the optimizers take the branches
that they take on a GPU.
"""

import ctypes
import os
import time
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

TYPE = "sim"


class Model(NamedTuple):
    capability: tuple[int, int] = (8, 0)
    has_float64: bool = True
    has_bindings: bool = False
    """oneCCL's, in place of torch's own xccl."""


MODELS = {
    "modern": Model(),
    "t4": Model(capability=(7, 5)),
    "p100": Model(capability=(6, 0)),
    "arc": Model(has_float64=False),
    "bindings": Model(has_bindings=True),
}
MODEL = MODELS[os.environ.get("SIMULATED_GPU", "modern")]
counts = Counter()
state = SimpleNamespace(owner=None, index=None, stream=None, allocated=0)
MEMORY = int(os.environ.get("SIMULATED_GPU_MIB", 2**16)) * 2**20


def use():
    """As with a real driver, a process that was forked after the first use cannot use it."""
    state.owner = state.owner or os.getpid()
    if state.owner != os.getpid():
        raise RuntimeError("Cannot re-initialize the device in a forked subprocess")


def holds(value):
    return isinstance(value, torch.Tensor) and value.device.type == TYPE


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _alias(tensor, device_code, index):
    """The same bytes on another device. DLPack's header has the device right after the data pointer."""
    view = torch.ops.aten.as_strided.default.redispatch
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = view(ON_CPU, tensor, [last + 1 if tensor.numel() else 0], [1], tensor.storage_offset())
    capsule = torch._C._to_dlpack(flat)
    header = (ctypes.c_int32 * 4).from_address(_capsule_pointer(capsule, b"dltensor"))
    header[2:] = device_code, index
    return view(ON_CPU, torch._C._from_dlpack(capsule), tensor.shape, tensor.stride(), 0)


_allocations = weakref.WeakSet()


def _allocate(size):
    state.allocated += size


def as_device_tensor(tensor):
    if (storage := tensor.untyped_storage()) not in _allocations:
        if state.allocated + storage.nbytes() > MEMORY:
            raise torch.OutOfMemoryError(
                f"The device is out of memory. Tried to allocate {storage.nbytes()} bytes"
            )
        _allocations.add(storage)
        _allocate(storage.nbytes())
        weakref.finalize(storage, _allocate, -storage.nbytes())
    return _alias(tensor, _DLPACK_EXTENSION, state.index or 0)


def as_host(value):
    """Arguments of any kind, for a CPU kernel."""
    if isinstance(value, list | tuple):
        return type(value)(map(as_host, value))
    if isinstance(value, torch.device) and value.type == TYPE:
        return torch.device("cpu")
    if not holds(value):
        return value
    if not value.numel():  # It may be an `out` that the kernel will resize.
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    return _alias(value, _DLPACK_CPU, 0)


_pinned = weakref.WeakSet()


def is_pinned(tensor):
    return tensor.untyped_storage() in _pinned


def _as_pinned(tensor):
    use()
    _pinned.add(tensor.untyped_storage())
    return tensor


class Stream:
    """Work is done at once, but what a side stream has written may be used only after waiting for it."""

    def __init__(self, device=None):
        self.written = set()

    def wait_stream(self, other):
        unready.difference_update(other.written)
        other.written.clear()


unready = set()
"""The addresses that a side stream has written, and that nobody has waited for."""
_DEFAULT_STREAM = Stream()


@contextmanager
def _stream(stream):
    state.stream = stream
    try:
        yield
    finally:
        state.stream = None


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self):
        use()
        counts["timing events"] += self._is_timed
        self._time = time.perf_counter()

    def query(self):
        counts["host reads"] += 1
        return True

    def elapsed_time(self, end):
        assert self._is_timed and end._is_timed
        return 1000 * (end._time - self._time)


def _set_device(index):
    use()
    state.index = index


def _properties(device):
    use()
    bus = {"pci_domain_id": 0, "pci_bus_id": 0x1A + device.index, "pci_device_id": 0}
    return SimpleNamespace(uuid=device.index, has_fp64=MODEL.has_float64, **bus)


def install():
    module = ModuleType(TYPE)
    vars(module).update(
        Event=Event,
        Stream=Stream,
        stream=_stream,
        current_stream=lambda device=None: state.stream or _DEFAULT_STREAM,
        synchronize=lambda device=None: counts.update(["host reads"]),
        is_available=lambda: True,
        is_initialized=lambda: state.owner is not None,
        _is_in_bad_fork=lambda: state.owner not in (None, os.getpid()),
        device_count=lambda: int(os.environ.get("SIMULATED_GPUS", 2)),
        current_device=lambda: state.index or 0,
        set_device=_set_device,
        get_device_name=lambda device: "simulated",
        get_device_properties=_properties,
        get_device_capability=lambda device: MODEL.capability,
        is_bf16_supported=lambda including_emulation=True: including_emulation or MODEL.capability >= (8, 0),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed=lambda seed: None,  # Its kernels draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.empty(0),
        set_rng_state=lambda values, device=None: None,
        device=lambda index: nullcontext(),
        mem_get_info=lambda device: (MEMORY - state.allocated, MEMORY),
        memory_reserved=lambda device: state.allocated,
        memory_allocated=lambda device: state.allocated,
        reset_peak_memory_stats=lambda: None,
        max_memory_allocated=lambda device: 0,
    )
    _setup_privateuseone_for_python_backend(TYPE, module)
    torch.autograd.set_multithreading_enabled(False)

    empty = torch.empty  # A device that is written in Python has no allocator for pinned memory.
    torch.Tensor.pin_memory = lambda tensor: tensor if is_pinned(tensor) else _as_pinned(tensor.clone())
    torch.empty = lambda *sizes, pin_memory=False, **options: (
        _as_pinned(empty(*sizes, **options)) if pin_memory else empty(*sizes, **options)
    )
