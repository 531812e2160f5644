"""torch's private names. After an upgrade of torch, tests/test_torch_compat.py names each one that has gone.

Other modules import them from here, so a call costs what it does through torch. This module imports nothing that
`import torch` doesn't.
"""

import ctypes
import functools
import inspect
import threading
from collections.abc import Callable
from pkgutil import resolve_name
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch._C._dynamo.guards import GlobalStateGuard as GlobalStateGuard
from torch._C._dynamo.guards import TensorGuards as TensorGuards
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as temporarily_clear_interpreter_stack
from torch._guards import CompileContext as CompileContext
from torch._guards import TracingContext as TracingContext
from torch._guards import tracing as tracing
from torch._library.utils import lookup_op as lookup_op
from torch._ops import OpOverload as OpOverload
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import meta_utils as meta_utils
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

# The private members that we use, set or override where they are, by class. Going through a function here would add a
# call to hot paths. The modules among them have variables that are rebound, or names that we look up as strings.
MEMBERS = {
    "Tensor": "_backward_hooks _grad _is_zerotensor _make_subclass _make_wrapper_subclass _post_accumulate_grad_hooks "
    "_use_count _values _version",
    "UntypedStorage": "_cdata",
    "_dynamo.OptimizedModule": "_orig_mod",
    "_dynamo.output_graph.OutputGraph": "_dynamo_source _param_name_to_source _source_to_user_stacks "
    "call_user_compiler compile_subgraph_reason compiler_fn export guards",
    "_dynamo.variables.builder.VariableBuilder": "_wrap install_guards source tx",
    "_dynamo.compiled_autograd.AutogradCompilerInstance": "begin_capture",
    "_dynamo.guards.GuardBuilder": "TYPE_MATCH get_guard_manager",
    "_guards.Guard": "create_fn originating_source",
    "_guards.GuardsSet": "inner",
    "_TorchCompileInductorWrapper": "compiler_name config get_compiler_config",
    "_ops.OpOverload": "_dispatch_cache _schema",
    "_subclasses.meta_utils": "safe_grad",
    "_tensor": "_rebuild_from_type_v2",
    "_utils": "_rebuild_meta_tensor_no_storage _rebuild_parameter _rebuild_parameter_with_state _rebuild_tensor_v2",
    "amp.GradScaler": "_check_scale_growth_tracker _enabled _growth_tracker _per_optimizer_states _scale "
    "_step_supports_amp_scaling",
    "autograd.Function": "_backward_cls",
    "autograd.forward_ad": "_current_level",
    "autograd.profiler": "_is_profiler_enabled",
    "_C._distributed_c10d.Backend": "_allgather_base _reduce_scatter_base",
    "distributed.ProcessGroup": "_device_types _get_backend",
    "distributed.ProcessGroupGloo._Options": "_timeout",
    "distributed.algorithms._checkpoint.checkpoint_wrapper": "_checkpoint_wrapped_module",
    "jit._recursive": "create_script_module_impl",
    "library.Library": "_destroy",
    "nn.Module": "_backward_hooks _backward_pre_hooks _buffers _call_impl _compiled_call_impl _forward_hooks "
    "_forward_pre_hooks _modules _non_persistent_buffers_set _parameters",
    "nn.MultiheadAttention": "_reset_parameters",
    "nn.modules.module": "_global_backward_hooks _global_backward_pre_hooks _global_forward_hooks "
    "_global_forward_pre_hooks",
    "nn.parallel.DistributedDataParallel": "_ddp_params_and_buffers_to_ignore",
    "ops.aten": "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward",
    "ops.c10d": "_allgather_base_ _reduce_scatter_base_",
    "optim.lr_scheduler.LRScheduler": "_last_lr _opt_called _step_count _wrapped_by_lr_sched",
    "utils.data.DataLoader": "_iterator",
    "utils.data.RandomSampler": "_num_samples",
}

# Imported when a module asks for them, since they are slow to import or missing from builds without torch.distributed.
ON_DEMAND = {
    "AutogradCompilerInstance": "_dynamo.compiled_autograd:AutogradCompilerInstance",
    "LocalSource": "_dynamo.source:LocalSource",
    "OutputGraph": "_dynamo.output_graph:OutputGraph",
    "StorageInfo": "distributed.checkpoint.filesystem:_StorageInfo",
    "VariableBuilder": "_dynamo.variables.builder:VariableBuilder",
    "broadcast_coalesced": "distributed:_broadcast_coalesced",
    "lookup_backend": "_dynamo:lookup_backend",
    "world": "distributed.distributed_c10d:_world",
}

# The dispatcher
AutoDispatchBelowAutograd = torch._C._AutoDispatchBelowAutograd
DisableAutocast = torch._C._DisableAutocast
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
DispatchKey = torch._C.DispatchKey
DispatchKeySet = torch._C.DispatchKeySet
ExcludeDispatchKeyGuard = torch._C._ExcludeDispatchKeyGuard
disable_current_modes = _disable_current_modes
disabled_torch_function_impl = torch._C._disabled_torch_function_impl
dispatch_get_all_op_names = torch._C._dispatch_get_all_op_names
dispatch_key_parse = torch._C._dispatch_key_parse
dispatch_keys = torch._C._dispatch_keys
dispatch_keyset_full_after = torch._C._dispatch_keyset_full_after
dispatch_tls_local_include_set = torch._C._dispatch_tls_local_include_set
is_torch_function_mode_enabled = torch._C._is_torch_function_mode_enabled
len_torch_dispatch_stack = torch._C._len_torch_dispatch_stack

# Autograd
current_autograd_node = torch._C._current_autograd_node
current_graph_task_id = torch._C._current_graph_task_id
execution_engine = torch.autograd.Variable._execution_engine
get_current_graph_task_keep_graph = torch._C._autograd._get_current_graph_task_keep_graph
is_checkpoint_valid = execution_engine.is_checkpoint_valid
is_fwd_grad_enabled = torch._C._is_fwd_grad_enabled
profiler_enabled = torch.autograd._profiler_enabled
will_engine_execute_node = torch._C._will_engine_execute_node

# torch.func, torch.compile and TorchScript
ScriptFunction = torch._C.ScriptFunction
ScriptMethod = torch._C.ScriptMethod
ScriptModule = torch._C.ScriptModule
ScriptModuleDict = torch._C.ModuleDict
ScriptParameterDict: Any = torch._C.ParameterDict
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
enter_autocast = torch.amp._enter_autocast
exit_autocast = torch.amp._exit_autocast
get_eval_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # type: ignore[attr-defined]
get_tracing_state = torch._C._get_tracing_state
jit_recursive: Any = torch.jit._recursive
set_grad_enabled = torch._C._set_grad_enabled
set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
unwrap_if_dead = torch._C._functorch.unwrap_if_dead

# Tensors, ops and modules
NormBase = torch.nn.modules.batchnorm._NormBase
assert_async = torch._assert_async
cross_entropy_loss = torch._C._nn.cross_entropy_loss
dtype_to_storage_type_map = torch.storage._dtype_to_storage_type_map
efficient_attention_forward = torch.ops.aten._efficient_attention_forward.default
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
flash_attention_forward = torch.ops.aten._flash_attention_forward.default
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
fused_sdp_choice = torch._fused_sdp_choice
has_compatible_shallow_copy_type = torch._has_compatible_shallow_copy_type
has_storage = torch._C._has_storage
rebuild_tensor_v3 = torch._utils._rebuild_tensor_v3
scaled_mm = torch._scaled_mm
unsafe_view = torch.ops.aten._unsafe_view.default

# The machine
EXTENSION_FILE = torch._C.__file__
is_avx512_bf16_supported = torch.cpu._is_avx512_bf16_supported
is_avx512_supported = torch.cpu._is_avx512_supported
# The getters of the settings that choose an op's kernels and that GlobalStateGuard leaves out.
KERNEL_SETTINGS = (
    torch._C._get_cudnn_allow_tf32, torch._C._get_cudnn_benchmark, torch._C._get_cudnn_deterministic,
    torch._C._get_cudnn_enabled, torch._C._get_cudnn_sdp_enabled, torch._C._get_flash_sdp_enabled,
    torch._C._get_math_sdp_enabled, torch._C._get_mem_efficient_sdp_enabled,
)  # fmt: skip

# Builds without CUDA may lack these, which are then None.
CudaDeviceProperties: Any = getattr(torch._C, "_CudaDeviceProperties", None)
cuda_current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
cuda_current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
cuda_current_stream: Any = getattr(torch._C, "_cuda_getCurrentStream", None)
_set_address_error = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_storage_use_count = getattr(torch._C, "_storage_Use_Count", None)


def __getattr__(name: str) -> Any:
    if name not in ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"torch.{ON_DEMAND[name]}")


@functools.cache
def missing_from_dynamo() -> list[str]:
    """The names from `ON_DEMAND` and `MEMBERS` that torch.compile's internals, which change often, no longer have."""
    missing = []
    for path, members in ({path: "" for path in ON_DEMAND.values()} | MEMBERS).items():
        if path.startswith(("_dynamo", "_guards", "_subclasses", "_TorchCompile")):
            try:
                owner = resolve_name(f"torch.{path}")
            except (ImportError, AttributeError):
                missing.append(path)
                continue
            # The attributes of instances show only in the methods' code.
            methods = (inspect.unwrap(each) for each in vars(owner).values() if inspect.isfunction(each))
            names = {*dir(owner), *(name for method in methods for name in method.__code__.co_names)}
            missing += [f"{path}.{member}" for member in members.split() if member not in names]
    return missing


def never_compile(code: CodeType) -> None:
    """Have Dynamo leave alone the frames of this code and all that they call. Unlike a wrapper, it costs no time."""
    skip = torch._C._dynamo.eval_frame._FrameAction.SKIP
    torch._C._dynamo.eval_frame.set_code_exec_strategy(code, torch._C._dynamo.eval_frame._FrameExecStrategy(skip, skip))


def guard_hooks() -> Callable[[], None]:
    """Have compiled code notice a module's hooks, until the result is called. It can be pickled.

    By default, what was compiled for a module without hooks also serves one that has some, and leaves them out.
    """
    undo = functools.partial(_skip_hook_guards, resolve_name("torch._dynamo.config").skip_nnmodule_hook_guards)
    _skip_hook_guards(False)
    torch.compiler.reset()
    return undo


def _skip_hook_guards(skips: bool) -> None:
    resolve_name("torch._dynamo.config").skip_nnmodule_hook_guards = skips


def add_lambda_guard(manager: Any, check: Callable[[Any], bool], description: str) -> None:
    """Newer versions also take the user's stack."""
    try:
        manager.add_lambda_guard(check, [description], None)
    except TypeError:
        manager.add_lambda_guard(check, [description])


def describe_guard(name: str, summary: Callable[[Any], Any]) -> None:
    """Newer versions reuse a nested region if each guard's value has the same summary, and refuse unknown guards."""
    guards = vars(resolve_name("torch._dynamo.guards"))
    if "GUARD_VALUE_DISPATCH" in guards:
        check = guards["GuardCheckSpec"](lambda _, value: summary(value), lambda value, seen: summary(value) == seen)
        guards["GUARD_VALUE_DISPATCH"][name] = check


def backend_collectives(group: Any, device: torch.device) -> Any:
    """The asynchronous collectives of a group's back end. Newer versions of torch have other names for them."""
    backend = group._get_backend(device)
    return SimpleNamespace(
        all_reduce=backend.allreduce,
        all_gather=getattr(backend, "all_gather_single", None) or backend._allgather_base,
        reduce_scatter=getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base,
        all_to_all=getattr(backend, "all_to_all_single", None) or backend.alltoall_base,
    )


def _track_saved_tensors_hooks() -> Callable[[bool], tuple | None]:
    """torch 2.7 can't say which hooks are in force, so this notes those that each thread enters and leaves."""
    autograd, local = torch._C._autograd, threading.local()
    push, pop = autograd._push_saved_tensors_default_hooks, autograd._pop_saved_tensors_default_hooks

    def noting_push(*hooks: Any) -> None:
        push(*hooks)
        vars(local).setdefault("stack", []).append(hooks)

    def noting_pop() -> None:
        pop()
        del vars(local).get("stack", [])[-1:]

    vars(autograd).update(_push_saved_tensors_default_hooks=noting_push, _pop_saved_tensors_default_hooks=noting_pop)
    return lambda _: stack[-1] if (stack := vars(local).get("stack")) else None


# Takes False, and gives the innermost pack and unpack hooks, or None.
top_saved_tensors_hooks: Any = vars(torch._C._autograd).get("_top_saved_tensors_default_hooks")
top_saved_tensors_hooks = top_saved_tensors_hooks or _track_saved_tensors_hooks()


def onednn_supports_bf16() -> bool:
    """Builds without oneDNN lack the op that tells."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def use_count(storage: torch.UntypedStorage) -> int:
    """How many tensors and Python objects hold the storage."""
    if _storage_use_count is not None:
        return _storage_use_count(storage._cdata)
    # The count follows the object's pointer to its virtual table.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value


def saved_by(node: Any, name: str) -> Any:
    """An argument that one of torch's own autograd nodes has saved for backward."""
    return getattr(node, f"_saved_{name}")


def hide_address(storage: torch.UntypedStorage, message: str) -> None:
    """Make asking for the storage's address an error. Builds without CUDA raise it with a message of their own."""
    if _set_address_error is not None:
        _set_address_error(storage._cdata, message)
    else:  # These are the flags that the call sets.
        ctypes.memset(storage._cdata + _offset_of_flags(), True, 3)


@functools.cache
def _offset_of_flags() -> int:
    """A StorageImpl says whether to check its address, then whether to refuse writers, then whether to refuse readers.

    Every build has a call that sets the first two, which shows where they are.
    """
    with DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = torch.empty(1, device="cpu")
        address = tensor.untyped_storage()._cdata
    before = ctypes.string_at(address, 72)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    changed = [index for index, byte in enumerate(ctypes.string_at(address, 72)) if byte != before[index]]
    if len(changed) != 2 or changed[1] != changed[0] + 1:
        raise RuntimeError(f"speed-strategy doesn't know the storages of torch {torch.__version__}. Upgrade it.")
    return changed[0]
