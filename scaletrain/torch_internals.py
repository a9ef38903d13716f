"""Every private name of torch's that scaletrain uses, and `check`, which says if this torch lacks one.

To use another, give it a plain name here and list it in `_NAMES` or `_INSTANCE_ATTRIBUTES`.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from scaletrain.errors import UsageError

PASSES_CALLS_ON = True  # so `called_by_task` looks at whoever called this module

SUPPORTED = ">=2.11,<2.15"  # as in pyproject.toml


def _unsupported(problem: str) -> UsageError:
    return UsageError(
        f"torch {torch.__version__} lacks a private name that scaletrain needs: {problem}. "
        f"Install a supported release: pip install 'torch{SUPPORTED}'"
    )


# Re-exports. `import torch` has loaded all of these modules already.
try:
    from torch._subclasses import fake_tensor
    from torch.nn.modules import batchnorm
    from torch.nn.utils import parametrizations
    from torch.utils import _python_dispatch, _pytree

    BatchNormBase = batchnorm._BatchNorm
    NormBase = batchnorm._NormBase
    SpectralNormParametrization = parametrizations._SpectralNorm
    FakeTensor = fake_tensor.FakeTensor
    FakeTensorMode = fake_tensor.FakeTensorMode
    is_fake = fake_tensor.is_fake
    unset_fake_temporarily = fake_tensor.unset_fake_temporarily
    VALUE_ERRORS = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
    TorchDispatchMode = _python_dispatch.TorchDispatchMode
    DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass

    tree_leaves = _pytree.tree_leaves
    tree_leaves_with_path = _pytree.tree_leaves_with_path
    tree_map = _pytree.tree_map
    tree_map_only = _pytree.tree_map_only
    tree_map_with_path = _pytree.tree_map_with_path

    foreach_copy_ = torch._foreach_copy_
    foreach_lerp_ = torch._foreach_lerp_
    foreach_mul_ = torch._foreach_mul_
    foreach_norm = torch._foreach_norm

    profiler_enabled = torch.autograd._profiler_enabled
except (ImportError, AttributeError) as error:
    raise _unsupported(str(error)) from error

# Names that are looked for in a stack, in a state dict or among an object's attributes.
BACKWARD_FUNCTION = "_engine_run_backward"  # the innermost Python frame during a backward
LOADER_WAIT_FUNCTION = "_try_get_data"  # where a DataLoader waits for its workers
EXTRA_STATE_KEY = "_extra_state"  # of what `get_extra_state` returns
# torch.compile, activation checkpointing and FSDP put these into a state dict's names, at any depth.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
MODULE_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_CHILD_TABLE = "_modules"
MODULE_CONVERT_METHOD = "_apply"  # behind `to`, `float`, `cuda` and their kin
FSDP_MODULE_MARK = "_is_fsdp_managed_module"
OPTIMIZER_STEPPED_MARK = "_opt_called"  # left by a scheduler


# Tensors

# Counts a tensor's in-place writes. It is read for every parameter at every step, so it is no Python function.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    if tensor._base is None:
        return tensor
    return tensor._base


def storage_use_count(tensor: torch.Tensor) -> int:
    """How many hold the tensor's memory. That includes `tensor`, and the storage's wrapper that this call makes."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def gradient_hook_tables(tensor: Any) -> tuple[dict[int, Any] | None, dict[int, Any] | None]:
    """The live tables of `register_hook` and `register_post_accumulate_grad_hook`, by their handles' numbers."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def next_node_number() -> int:
    """The number that this thread's next autograd node will get. A backward runs the highest that is ready first."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def function_of(node: Any) -> type | None:
    """The `autograd.Function` whose backward an autograd node runs, if it is one's."""
    return getattr(node, "_forward_cls", None)


def before_each_backward(look: Callable[[Sequence[Any]], None]) -> AbstractContextManager[Any]:
    """Meanwhile `look` gets the tensors or gradient edges at which each `backward` and `autograd.grad` starts."""
    run = torch.autograd._engine_run_backward

    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        look(roots)
        return run(roots, *args, **kwargs)

    return patch.object(torch.autograd, "_engine_run_backward", run_backward)


def has_old_backward_hook(module: nn.Module) -> bool:
    """One from the deprecated `register_backward_hook`, which torch puts on the module's last operation."""
    return bool(module._backward_hooks) and not module._is_full_backward_hook


def saved_tensor_hooks_active() -> bool:
    """True under `checkpoint(..., use_reentrant=False)`, for example."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def overload_packet(operator: Any) -> Any:
    """From `aten.add.Tensor`, `aten.add`."""
    return operator._overloadpacket


def mutates_arguments(operator: Any) -> bool:
    return operator._schema.is_mutable


def cpu_has_native_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


# Modules. The tables are live, and hold only the module's own entries.


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_pre_hook_table(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def scratch_tables(module: nn.Module, hook_in_place_of: Callable[[Any], Any]) -> dict[str, Any]:
    """Entries for `vars(module)`, for a trial: copies of its buffers, and other forward hooks."""
    buffers = {key: buffer.clone() for key, buffer in module._buffers.items() if buffer is not None}
    hooks = {number: hook_in_place_of(hook) for number, hook in module._forward_hooks.items()}
    return {"_buffers": module._buffers | buffers, "_forward_hooks": hooks}


def non_persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


# Optimizers


def step_hook_table(optimizer: torch.optim.Optimizer, kind: str) -> dict[int, Any]:
    """The live table of the "pre" or "post" hooks. A wrapper that never calls Optimizer.__init__ has none."""
    return getattr(optimizer, f"_optimizer_step_{kind}_hooks", {})


def has_torch_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


# The compiler, which is slow to import


def import_compiler() -> None:
    import_module("torch._dynamo")


def compile_mode_options(mode: str | None) -> dict[str, Any]:
    """The options of Inductor that a `mode` of `torch.compile` stands for."""
    from torch._inductor import list_mode_options

    return list_mode_options(mode)


def inductor_backend() -> Any:
    return torch._dynamo.lookup_backend("inductor")


def numpy_untraced() -> AbstractContextManager[Any]:
    """Inside, the compiler leaves NumPy's calls to NumPy."""
    return torch._dynamo.config.patch(trace_numpy=False)


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether this is what `torch.compile(module)` returns."""
    return hasattr(module, "_orig_mod")


def wrap_module_call(module: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap the module's whole call, hooks included, in the way of `Module.compile`."""
    module._compiled_call_impl = wrap(module._call_impl)


def unwrap_module_call(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)


def extension_build_folder(name: str) -> str:
    from torch.utils.cpp_extension import _get_build_directory

    return _get_build_directory(name, verbose=False)


# DataLoader. An `iterator` is what `iter(loader)` returns.


def loader_signals_unwatched() -> AbstractContextManager[Any]:
    """Iterators that are made inside install no SIGCHLD handler. Pass each to `mark_workers_unwatched`."""
    signal_handling = torch.utils.data._utils.signal_handling
    return patch.multiple(signal_handling, _set_worker_pids=lambda *_: None, _set_SIGCHLD_handler=lambda: None)


def mark_workers_unwatched(iterator: Any) -> None:
    iterator._worker_pids_set = False


def loader_workers(iterator: Any) -> list[Any]:
    """Its worker processes, if it has any."""
    return getattr(iterator, "_workers", [])


def shut_down_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def loader_index_queues(iterator: Any) -> list[Any]:
    return iterator._index_queues


def forget_worker_info() -> None:
    """Make `get_worker_info()` return None in this worker."""
    torch.utils.data._utils.worker._worker_info = None


# Process groups


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def forget_process_groups(keep_alive: list[Any]) -> None:
    """Empty torch's records of its groups without destroying the groups. Copies of the records go to `keep_alive`."""
    c10d: Any = dist.distributed_c10d
    for name in _GROUP_RECORDS:
        record = getattr(c10d._world, name)
        keep_alive.append(dict(record))
        record.clear()
    c10d._update_default_pg(None)
    c10d._unregister_all_process_groups()
    c10d._world.group_count = 0


_GROUP_RECORDS = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg")


# DistributedDataParallel


def ddp_use_builtin_all_reduce(ddp: Any) -> None:
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)


def ddp_mark_ready(ddp: Any, number: int) -> None:
    """Act as if the gradient of the trainable parameter with this number had arrived."""
    ddp.reducer._autograd_hook(number)


def ddp_require_reduced(ddp: Any) -> None:
    """Raises unless every bucket of the last backward has been reduced."""
    ddp.reducer._check_reducer_finalized()


def ddp_rebuild_buckets(ddp: Any) -> None:
    ddp.reducer._rebuild_buckets()


# FSDP2. A `module` is one that was given to `fully_shard`.


def local_shard(dtensor: Any) -> torch.Tensor:
    """This rank's part itself. `to_local` would go through autograd."""
    return dtensor._local_tensor


def fsdp_remove_forward_hooks(module: Any) -> None:
    state = module._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()


def fsdp_reduce_gradients(module: Any) -> None:
    """Start the reduce-scatter of this module's own group of parameters."""
    group = module._get_fsdp_state()._fsdp_param_group
    if group is not None:
        group.post_backward()


def fsdp_finish_backward(root: Any) -> None:
    """What FSDP does when a backward ends: reduce every gradient that is left, and wait for all."""
    root._get_fsdp_state()._root_post_backward_final_callback()


# The check

_FSDP_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state"
_SLOW_TO_IMPORT = (
    "torch._dynamo",
    "torch._inductor",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.utils.cpp_extension",
)

# By module. The re-exports aren't listed, since importing this file has found them.
_NAMES = {
    "torch": (
        "Tensor._backward_hooks",
        "Tensor._base",
        "Tensor._post_accumulate_grad_hooks",
        "Tensor._version",
        "UntypedStorage._cdata",
        "_C._autograd._get_sequence_nr",
        "_C._autograd._top_saved_tensors_default_hooks",
        "_C._storage_Use_Count",
        "autograd._engine_run_backward",
        "autograd.graph.Node._sequence_nr",
        "autograd.graph._engine_run_backward",
        "cpu._is_amx_tile_supported",
        "cpu._is_avx512_bf16_supported",
        "ops.aten.add.Tensor._overloadpacket",
        "ops.aten.add.Tensor._schema.is_mutable",
    ),
    "torch._dynamo": ("config.trace_numpy", "lookup_backend"),
    "torch._inductor": ("list_mode_options",),
    "torch.distributed": ("Reducer._autograd_hook", "Reducer._check_reducer_finalized", "Reducer._rebuild_buckets"),
    "torch.distributed.distributed_c10d": (
        "_get_default_store",
        "_unregister_all_process_groups",
        "_update_default_pg",
        "_world.group_count",
        *(f"_world.{name}" for name in _GROUP_RECORDS),
    ),
    "torch.distributed.fsdp": ("FSDPModule._get_fsdp_state",),
    _FSDP_STATE: ("FSDPState._root_post_backward_final_callback",),
    "torch.distributed.tensor": ("DTensor._local_tensor",),
    "torch.nn": (
        "Module._apply",
        "Module._call_impl",
        "Module._compiled_call_impl",
        "parallel.DistributedDataParallel._register_builtin_comm_hook",
    ),
    "torch.nn.modules._functions": ("BackwardHookFunction._backward_cls._forward_cls",),
    "torch.utils.cpp_extension": ("_get_build_directory",),
    "torch.utils.data": (
        "_utils.signal_handling._set_SIGCHLD_handler",
        "_utils.signal_handling._set_worker_pids",
        "_utils.worker._worker_info",
        "dataloader._MultiProcessingDataLoaderIter._shutdown_workers",
        "dataloader._MultiProcessingDataLoaderIter._try_get_data",
    ),
}

# By module and class. An instance would cost too much to make, so these are looked for in the class's methods.
_INSTANCE_ATTRIBUTES = {
    ("torch._dynamo", "eval_frame.OptimizedModule"): ("_orig_mod",),
    (_FSDP_STATE, "FSDPState"): ("_fsdp_param_group", "_post_forward_hook_handle", "_pre_forward_hook_handle"),
    ("torch.nn", "Module"): (
        "_buffers",
        "_is_full_backward_hook",
        "_modules",
        "_non_persistent_buffers_set",
        "_parameters",
        *MODULE_HOOK_TABLES,
    ),
    ("torch.optim", "Optimizer"): ("_optimizer_step_post_hooks", "_optimizer_step_pre_hooks"),
    ("torch.optim", "lr_scheduler.LRScheduler"): (OPTIMIZER_STEPPED_MARK, "_wrapped_by_lr_sched"),
    ("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter"): (
        "_index_queues",
        "_worker_pids_set",
        "_workers",
    ),
}


def check() -> None:
    """Raise a UsageError if this torch lacks one of the names. Parts that are slow to import count once imported."""
    for module, paths in _NAMES.items():
        if _is_in_use(module):
            for path in paths:
                _find(module, path)
    for (module, path), attributes in _INSTANCE_ATTRIBUTES.items():
        if _is_in_use(module):
            known = _names_in_class(_find(module, path))
            for attribute in attributes:
                if attribute not in known:
                    raise _unsupported(f"{module}.{path}.{attribute}")


def _is_in_use(module: str) -> bool:
    return all(package in sys.modules for package in _SLOW_TO_IMPORT if module.startswith(package))


def _find(module: str, path: str) -> Any:
    try:
        return attrgetter(path)(import_module(module))
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"{module}.{path}") from error


@cache
def _names_in_class(kind: type) -> set[str]:
    """Its members, and the attributes that its methods mention."""
    names = set(vars(kind))
    for member in vars(kind).values():
        method = inspect.unwrap(member)
        if inspect.isfunction(method):
            names.update(_names_in_code(method.__code__))
    return names


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a nested function
            yield from _names_in_code(constant)
