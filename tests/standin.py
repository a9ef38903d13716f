"""A stand-in for an accelerator, which refuses mixed host and device tensors and notes where the host would wait.

`cpu:0` is the device and plain `cpu` is the host. torch drops that index, so a mark on each storage keeps it. All the
arithmetic runs on the CPU: this shows where tensors are, and nothing about kernels, streams, memory or NCCL.
"""

import sys
import threading
import traceback
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.utils.checkpoint
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from scaletrain.distributed.device import synchronize
from scaletrain.distributed.world import World

DEVICE = torch.device("cpu", 0)
MIXED = "Expected all tensors to be on the same device"
UNSAFE_TO_AUTOCAST = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
    "Many models use a sigmoid layer right before the binary cross entropy layer.\n"
    "In this case, combine the two layers using torch.nn.functional.binary_cross_entropy_with_logits\n"
    "or torch.nn.BCEWithLogitsLoss.  binary_cross_entropy_with_logits and BCEWithLogits are\n"
    "safe to autocast."
)

aten = torch.ops.aten
_COPIES = {aten.copy_, aten._foreach_copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten._unique2}
_TAKE_NO_HOST_SCALARS = {aten.stack, aten._fused_adam_, aten._fused_adamw_}
_ENGINES = ("torch.distributed", "torch.nn.parallel", "torch.autograd")


@contextmanager
def stand_in():
    """Runs started inside use the device. Yields a growing list of the host's waits, each as "module:line"."""
    waits = []
    with ExitStack() as stack:
        for owner, name, replacement in [*_engine_patches(), *_scaletrain_patches(waits)]:
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(_watching(waits))
        yield waits


def on_device(tensor):
    return getattr(_storage(tensor), "on_stand_in", False)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()


def _tensors(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(*value)
    return found


def _positions(args):
    return [[arg[i] if isinstance(arg, list) and arg else arg for arg in args] for i in range(len(args[0]))]


class _DeviceType(str):
    """DeepSpeed uses one word for the device's type, which has to stay "cpu", and for the device itself."""


def _is_the_device(device):
    return isinstance(device, _DeviceType) or torch.device(device) == DEVICE


def _note_wait(waits):
    """Blames the innermost caller, looking through torch's helpers but not through its engines."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if (module, frame.f_code.co_name) == ("scaletrain.distributed.device", "upload"):
            return  # its branch for a GPU doesn't block
        if module.startswith(_ENGINES) or module.partition(".")[0] not in ("torch", __name__):
            waits.append(f"{module}:{line}")
            return


class _Kernels(TorchDispatchMode):
    """Sees every kernel, those of a backward too: checks its inputs and marks its new storages."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits
        self.allocating_on_device = True  # what C++ allocates unasked, such as DDP's buckets, goes with the model

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back here with its local tensors
        kwargs = kwargs or {}
        op = func.overloadpacket
        over_lists = op.__name__.startswith(("_foreach_", "_fused_"))
        with torch._C.DisableTorchFunction():
            # An operation over lists is one for each position, and those may be in different places.
            for own in _positions(args) if over_lists else [args]:
                self._check(op, own, kwargs)
            result = func(*args, **kwargs)
        old = {id(_storage(tensor)) for tensor in _tensors(*args, *kwargs.values())}
        for position, storage in enumerate(map(_storage, _tensors(result))):
            if id(storage) not in old:
                storage.on_stand_in = on_device(args[0][position]) if over_lists else self.allocating_on_device
        return result

    def _check(self, op, args, kwargs):
        inputs = _tensors(*args, *kwargs.values())
        on_host = [tensor for tensor in inputs if not on_device(tensor)]
        if len(on_host) == len(inputs):
            return
        if op in _COPIES:
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
            waits = on_host and not non_blocking
        elif op in _INDEXING and on_device(args[0]):
            # The host's indices are copied up first, and a mask decides the result's size.
            waits = any(not on_device(index) or index.dtype == torch.bool for index in _tensors(args[1]))
        else:
            waits = op in _READS
            written = _tensors(args[0]) if op.__name__.endswith("_") else []
            refused = [tensor for tensor in on_host if tensor.ndim or op in _TAKE_NO_HOST_SCALARS]
            if refused or not all(map(on_device, written)):
                raise RuntimeError(f"{MIXED}, but {op} got tensors on the stand-in device and on the host.")
        if waits:
            _note_wait(self.waits)


class _Calls(TorchFunctionMode):
    """Sees every call from Python, where a device still has its index: decides where the results go."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func == torch.Tensor.device.__get__ and on_device(args[0]):
            return DEVICE
        if func == torch.Tensor.is_cpu.__get__ and on_device(args[0]):
            return False
        if func is torch.Tensor.cpu:
            return self._to(args[0], "cpu", **kwargs)
        if func in (torch.Tensor.to, torch.Tensor.type_as):
            return self._to(*args, **kwargs)
        if func in (torch.tensor, torch.as_tensor):  # these are made where their data is, and then copied
            device = kwargs.pop("device", None)
            data = args[0] if args else kwargs["data"]
            with self._allocating(isinstance(data, torch.Tensor) and on_device(data)):
                made = func(*args, **kwargs)
            return self._to(made, device=device)

        uses_device = any(map(on_device, _tensors(*args, *kwargs.values())))
        if uses_device:
            self._check(func)
        elif func in (dist.all_reduce, dist.broadcast) and kwargs.get("group") is None:  # NCCL's, on a GPU
            raise RuntimeError("The default process group takes no host tensors on the stand-in device.")
        asked = kwargs.get("device")
        with self._allocating(uses_device if asked is None else _is_the_device(asked)):
            return func(*args, **kwargs)

    def _check(self, func):
        if func in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise TypeError("can't convert a tensor on the stand-in device to numpy. Use Tensor.cpu() first.")
        if func is F.binary_cross_entropy and torch.is_autocast_enabled("cpu"):
            raise RuntimeError(UNSAFE_TO_AUTOCAST)
        if func is torch.Tensor.tolist:
            _note_wait(self.kernels.waits)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is None:
            arrives = on_device(tensor)
        else:
            target = args[0] if args else kwargs["device"]
            arrives = on_device(target) if isinstance(target, torch.Tensor) else _is_the_device(target)
        crosses = arrives != on_device(tensor)
        if crosses and not non_blocking:
            _note_wait(self.kernels.waits)
        with self._allocating(arrives):
            layout = layout or torch.preserve_format
            return tensor.to(device and device.type, dtype, copy=copy or crosses, memory_format=layout)

    @contextmanager
    def _allocating(self, on_the_device):
        before = self.kernels.allocating_on_device
        self.kernels.allocating_on_device = on_the_device
        try:
            yield
        finally:
            self.kernels.allocating_on_device = before


@contextmanager
def _watching(waits):
    """In this thread, in its backwards, and in the threads that write its checkpoints."""
    kernels = _Kernels(waits)
    calls = _Calls(kernels)
    run_backward, run_thread = torch.autograd._engine_run_backward, threading.Thread.run

    def backward(*args, **kwargs):
        with calls:  # torch turned it off to make this call, and the engines do their work in hooks
            return run_backward(*args, **kwargs)

    def thread(self):
        with ExitStack() as stack:
            if self.name == "scaletrain-save":
                own = stack.enter_context(_Kernels([]))  # its waits hold up no step
                stack.enter_context(_Calls(own))
            run_thread(self)

    with (
        patch.object(torch.autograd, "_engine_run_backward", backward),
        patch.object(threading.Thread, "run", thread),
        kernels,
        calls,
    ):
        yield


def _engine_patches():
    """FSDP and DeepSpeed find their device by themselves, and would take the host."""
    accelerator = type(import_module("deepspeed").get_accelerator())
    fully_shard = import_module("torch.distributed.fsdp._fully_shard._fully_shard")
    # Activation checkpointing compares `.device` between its two forwards, but reads the first where the index is lost.
    comparisons = {"default": lambda x: (x.shape, x.dtype, on_device(x)), "none": lambda x: None}
    return [
        (torch.utils.checkpoint, "_allowed_determinism_checks_to_fns", comparisons),
        (fully_shard, "_get_device_from_mesh", lambda mesh: DEVICE),
        (accelerator, "device_name", lambda self, index=None: _DeviceType("cpu") if index is None else str(DEVICE)),
        (accelerator, "current_device_name", lambda self: str(DEVICE)),
        (accelerator, "on_accelerator", lambda self, tensor: on_device(tensor)),
    ]


def _scaletrain_patches(waits):
    join = World.__init__

    def join_with_the_device(world, *args, **kwargs):
        join(world, *args, **kwargs)
        world.device = DEVICE

    for engine in ("ddp", "fsdp", "zero"):
        import_module(f"scaletrain.backends.{engine}.engine")  # a later import would keep the patched `synchronize`
    ours = [module for name, module in sys.modules.items() if name.startswith("scaletrain.")]
    users = [module for module in ours if vars(module).get("synchronize") is synchronize]
    return [
        (World, "__init__", join_with_the_device),
        *((module, "synchronize", lambda device: _note_wait(waits)) for module in users),
    ]
