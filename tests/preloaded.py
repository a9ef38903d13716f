"""Work that the fork server does once, so that no rank has to repeat it. A group is replaced after most errors."""

import gc

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401  every ZeRO engine imports it, and so all of Inductor
import pytest  # noqa: F401
from deepspeed.ops.op_builder import CPUAdamBuilder

CPUAdamBuilder().simd_width()  # DeepSpeed asks a subprocess about the processor, once in each process
gc.freeze()
