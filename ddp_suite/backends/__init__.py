"""Devices, collectives and precision. Only this package knows one kind of device from another."""

from ddp_suite.backends.backend import Backend
from ddp_suite.backends.catalogue import BACKENDS, CpuCcl, CpuGloo, CpuMpi, CudaNccl, XpuCcl, auto
from ddp_suite.backends.runtime import Runtime

__all__ = ["BACKENDS", "Backend", "CpuCcl", "CpuGloo", "CpuMpi", "CudaNccl", "Runtime", "XpuCcl", "auto"]
