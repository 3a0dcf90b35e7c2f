"""The private torch functions and attributes that the package reads, so that a new torch breaks few files.

The exception is a subclass of `nn.Module` that overrides one of its private methods, such as `_apply`.
"""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

# Looked up at import, so that a torch without one of them fails here and by name. They are relative to `torch`.
NEEDED = """
    _C.DisableTorchFunction _C._are_functorch_transforms_active _C._current_graph_task_id _C._has_storage
    _C._is_fwd_grad_enabled _C._is_torch_function_mode_enabled _C._is_tracing _C._log_api_usage_once
    _C._len_torch_dispatch_stack _C._pop_torch_dispatch_stack
    _C._len_torch_function_stack _C._pop_torch_function_stack _C._push_on_torch_function_stack
    _C._autograd._get_current_graph_task_keep_graph _C._autograd._top_saved_tensors_default_hooks
    _C._autograd._unsafe_set_version_counter
    _C._functorch.get_interpreter_stack _C._functorch.get_unwrapped _C._functorch.is_batchedtensor
    _C._functorch.is_functorch_wrapped_tensor _C._functorch.maybe_get_bdim
    _assert _disable_dynamo _foreach_copy_ _functorch.pyfunctorch.temporarily_clear_interpreter_stack
    Tensor._base Tensor._is_zerotensor Tensor._version
    autograd.Variable._execution_engine.queue_callback autograd.forward_ad._current_level
    nn.Module._call_impl nn.Module._compiled_call_impl nn.modules.module._has_any_global_hook
    nn.parallel.DistributedDataParallel._get_active_ddp_module
    overrides._get_current_function_mode overrides._get_current_function_mode_stack overrides._pop_mode_temporarily
    utils._device.DeviceContext utils._pytree.SUPPORTED_NODES
    utils._python_dispatch.TorchDispatchMode utils._python_dispatch._get_current_dispatch_mode_stack
"""


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.{name}")
    except (AttributeError, ImportError):
        return None


def _lacks(name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    return not hasattr(_find(owner) if owner else torch, attribute)


if missing := list(filter(_lacks, NEEDED.split())):
    raise ImportError(
        f"analognn needs torch.{missing[0]}, which torch {torch.__version__} does not have. "
        "Install a torch from 2.8 to 2.14, or a newer analognn."
    )

from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack  # noqa: E402
from torch.utils._device import DeviceContext  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack  # noqa: E402


def is_plain_eager() -> bool:
    """False while torch.func, forward AD or a tracer watches tensor operations, which raw loops would evade."""
    return not (
        torch._C._are_functorch_transforms_active()
        or (torch._C._len_torch_dispatch_stack() and not _only_transparent_modes())
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def lookalike_check(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test that other tensors differ from these only in their values, and that `is_plain_eager` still holds.

    One call into torch compares types, dtypes, devices, shapes, strides, `requires_grad` and dispatch keys, which show
    transforms, tracers and lazy tensors. It refuses a tensor that is given twice.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError):  # it only saves time: every call then takes the way of a first one
        return lambda *others: False
    check, forward_ad = guards.check, torch.autograd.forward_ad
    if torch._C._len_torch_dispatch_stack():  # all modes have the same key
        return lambda *others: check(*others) and is_plain_eager()
    return lambda *others: check(*others) and forward_ad._current_level < 0


class WatchingMode(TorchDispatchMode):
    """A dispatch mode of ours. While it is on, effects run as torch operations, so that it sees them."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler


class TransparentMode(WatchingMode):
    """A dispatch mode that need not see what a fused loop does."""

    def before_write(self, tensor: torch.Tensor) -> None:
        """A fused loop is about to write to a tensor that it did not make."""


def announce_write(tensor: torch.Tensor) -> None:
    """Do for a fused loop what torch does when one of its own operations writes in place."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, TransparentMode):
            mode.before_write(tensor)
    torch.autograd.graph.increment_version(tensor)


def is_watched_by_a_mode() -> bool:
    """Whether a function mode is on, other than that of `set_default_device`, which only places new tensors."""
    return torch._C._is_torch_function_mode_enabled() and not all(
        isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack()
    )


def _only_transparent_modes() -> bool:
    return all(isinstance(mode, TransparentMode) for mode in _get_current_dispatch_mode_stack())


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def overload_with_generator(operator: Any) -> Any:
    """The form of an ATen operator that takes the same arguments and a `generator`, if it has one."""
    packet, wanted = operator.overloadpacket, {*argument_names(operator), "generator"}
    overloads = (operator, *(getattr(packet, name) for name in packet.overloads()))
    return next((overload for overload in overloads if set(argument_names(overload)) == wanted), None)


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether `data_ptr` leads to the values: not so for batched gradients, lazy negations and lazy zeros."""
    return torch._C._has_storage(tensor) and not tensor.is_neg() and not tensor._is_zerotensor()


def outside_compiler(function: Any) -> Any:
    """Like `torch.compiler.disable`, without the second that it takes to import the compiler."""
    return torch._disable_dynamo(function)


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python preamble, which only serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


CHILDREN_ATTRIBUTE = "_modules"
FORWARD_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks")
HOOK_ATTRIBUTES = (*FORWARD_HOOK_ATTRIBUTES, "_backward_hooks", "_backward_pre_hooks")


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def children_by_name(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def attribute_stores(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dictionaries in which a module's attributes are looked up, in order."""
    return module.__dict__, module._parameters, module._buffers, module._modules


def native_library_path() -> str:
    return torch._C.__file__


def active_ddp() -> Any:
    """The `DistributedDataParallel` module whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


FSDP_MARK = "_is_fsdp_managed_module"  # set on every module whose parameters `fully_shard` has taken, last on its root


def fsdp_dtypes() -> dict[torch.nn.Module, torch.dtype | None]:
    """For each module in this process that was given to `fully_shard`, the type to which it casts parameters."""
    from torch.distributed._composable_state import _get_module_state, _module_state_mapping

    policies = {
        module: getattr(_get_module_state(module), "_mp_policy", None) for module in list(_module_state_mapping)
    }
    return {module: policy.param_dtype for module, policy in policies.items() if policy is not None}


def whole_group(mesh: Any) -> Any:
    """The process group of all the ranks in a device mesh."""
    if mesh.size() == torch.distributed.get_world_size():
        return torch.distributed.group.WORLD
    return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")


class Unsharded(torch.nn.Module):
    """A container that `fully_shard` passes over, as it does one that was given to `replicate`."""

    def __getattr__(self, name: str) -> Any:
        if name == getattr(sys.modules.get("torch.distributed._composable.contract"), "REGISTRY_KEY", None):
            return {"replicate": None}
        return super().__getattr__(name)

    def _get_name(self) -> str:
        return "Module"


def parameter_store(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_store(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


# The methods of a linear layer or a convolution that lead to its product.
LAYER_METHODS = "forward", "_conv_forward"
# The attribute that `Module.__call__` prefers to its own machinery, hooks included.
CALL_OVERRIDE = "_compiled_call_impl"
# The bookkeeping that every module has in its `__dict__`.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}


def plain_call(module: torch.nn.Module) -> Any:
    """Calls `module` with its hooks, whatever `CALL_OVERRIDE` holds."""
    return module._call_impl


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes to a tensor and its views."""
    return -1 if tensor.is_inference() else tensor._version


def custom_function(tensor: torch.Tensor) -> Any:
    """The backward node of the user's `autograd.Function` that made `tensor`, if one did."""
    node = tensor.grad_fn
    return node if isinstance(node, torch.autograd.function.BackwardCFunction) else None


def saved_tensor_hook() -> Any:
    """The packing hook in force, as activation checkpointing installs one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def transform_depth() -> int:
    """How many `torch.func` transforms enclose the caller."""
    return len(torch._C._functorch.get_interpreter_stack() or ())


def outside_transforms() -> Any:
    """A context in which no `torch.func` transform is active. Only `unwrapped` tensors may be used in it."""
    return temporarily_clear_interpreter_stack() if transform_depth() else contextlib.nullcontext()


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it differs between the samples of a `vmap`."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return functorch.is_batchedtensor(tensor)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor that looks as `tensor` does inside its transforms. Under `vmap`, it is the first sample."""
    functorch, inner, axes = torch._C._functorch, tensor, []
    while functorch.is_functorch_wrapped_tensor(inner):
        axes += [functorch.maybe_get_bdim(inner)] if functorch.is_batchedtensor(inner) else []
        inner = functorch.get_unwrapped(inner)
    for axis in reversed(axes):
        inner = inner.select(axis, 0)
    return tensor if inner is tensor else inner.detach().requires_grad_(tensor.requires_grad)


def in_backward() -> bool:
    return backward_pass_id() != -1


def backward_retains_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def outside_mode(mode: Any) -> Any:
    """A context in which the function mode `mode` is off the stack, if it is the innermost."""
    if torch.overrides._get_current_function_mode() is mode:
        return torch.overrides._pop_mode_temporarily()
    return contextlib.nullcontext()


def pytree_node(kind: type) -> Any:
    """How a container type registered with torch (model outputs, for one) is taken apart and rebuilt."""
    return torch.utils._pytree.SUPPORTED_NODES.get(kind)


def share_state(module: torch.nn.Module, source: torch.nn.Module, children: Any) -> None:
    """Make `module` hold the very tensors and state-dict hooks of `source`, and `children` as submodules."""
    shared = [name for name in MODULE_INTERNALS if "state_dict" in name]
    for name in (*shared, "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[name] = vars(source)[name]
    vars(module)["_modules"] = children


def memory(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views. It is 0 for one that has no plain memory."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # sparse, or inside torch.func
        return 0


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a `torch.func` transform."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def unwrapped_once(tensor: torch.Tensor) -> torch.Tensor:
    return torch._C._functorch.get_unwrapped(tensor)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def backward_pass_id() -> int:
    """It grows with each backward pass that is started, and is -1 outside one."""
    return torch._C._current_graph_task_id()


def after_this_backward_pass(callback: Callable[[], None]) -> None:
    """The pass holds `callback` for as long as it lasts, and calls it if it succeeds."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def scale_of(scaler: Any) -> torch.Tensor | None:
    """That of a `GradScaler` which has scaled something. Its `get_scale` would wait for the GPU."""
    return scaler._scale


def view_base(tensor: torch.Tensor) -> Any:
    """The tensor that it is a view of, or None."""
    return tensor._base


def set_version(tensor: torch.Tensor, count: int) -> None:
    if version(tensor) != count:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


@functools.cache
def _written_parameters(operator: Any) -> list[tuple[int, str]]:
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    # Batch normalisation updates its statistics without declaring it.
    written = (a.name.startswith("running_") or (a.alias_info is not None and a.alias_info.is_write) for a in arguments)
    return [(at, arguments[at].name) for at, flag in enumerate(written) if flag]


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call of an ATen operator writes to."""
    values = [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_parameters(operator)]
    return [
        x for value in values for x in (value if isinstance(value, list) else [value]) if isinstance(x, torch.Tensor)
    ]


def without_function_modes() -> Any:
    """For a dispatch mode, whose own calls a function mode would see when they come from TorchScript."""
    return torch._C.DisableTorchFunction()


def mode_stacks() -> tuple[list[Any], list[Any]]:
    """This thread's function modes and dispatch modes."""
    return torch.overrides._get_current_function_mode_stack(), _get_current_dispatch_mode_stack()


def restore_modes(stacks: tuple[list[Any], list[Any]]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in stacks[0]:
        torch._C._push_on_torch_function_stack(mode)
    while torch._C._len_torch_dispatch_stack() > len(stacks[1]):
        torch._C._pop_torch_dispatch_stack(None)


def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def checkpoint_of(hook: Any) -> Any:
    """The call of non-reentrant `checkpoint` whose packing hook this is, or None. It repeats its `recompute_fn`."""
    if getattr(hook, "__qualname__", "").startswith("_checkpoint_hook."):
        return hook.__closure__[hook.__code__.co_freevars.index("frame")].cell_contents
    return None


def in_custom_forward() -> bool:
    """Whether the caller may be inside the `forward` of an `autograd.Function`, which turns forward AD off."""
    return not torch._C._is_fwd_grad_enabled()


# What torchvision and timm call in their `forward`, and which changes nothing.
HARMLESS = torch._assert, torch._C._log_api_usage_once


def is_native(function: Any) -> bool:
    """Whether it is one of torch's operators, which a function mode sees."""
    name = getattr(function, "__name__", "")
    homes = (getattr(torch._C, home) for home in ("_VariableFunctions", "_nn", "_fft", "_linalg", "_special"))
    return any(getattr(home, name, None) is function for home in homes)
