"""Every private torch name that the hooks rely on. Importing this module is the check that they exist."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
import torch.utils._foreach_utils

from gpumon_hooks.process import patches
from gpumon_hooks.process.guard import strip_hook_frames

_C: Any = torch._C

no_torch_functions = _C.DisableTorchFunction
no_autograd = _C._AutoDispatchBelowAutograd
push_mode = _C._push_on_torch_function_stack
pop_mode = _C._pop_torch_function_stack
get_mode_count = _C._len_torch_function_stack

is_any_autocast_enabled = _C._is_any_autocast_enabled
get_next_sequence_number = _C._autograd._get_sequence_nr
get_backward_task_id = _C._current_graph_task_id

get_dispatch_mode_count = _C._len_torch_dispatch_stack
is_in_functorch_transform = _C._are_functorch_transforms_active
is_jit_tracing = _C._is_tracing

# Only in CUDA builds.
has_cuda_context: Callable[[int], bool] = getattr(_C, "_cuda_hasPrimaryContext", lambda _index: False)
observe_out_of_memory: Any = getattr(_C, "_cuda_attach_out_of_memory_observer", None)
cuda_state = vars(torch.cuda)
call_on_cuda_init: Callable[[Callable[[], object]], None] = torch.cuda._lazy_call

foreach_norm: Callable[..., tuple[torch.Tensor, ...]] = torch._foreach_norm
flatten = _C._nn.flatten_dense_tensors
group_by_device_and_dtype: Any = torch.utils._foreach_utils._group_tensors_by_device_and_dtype


def get_default_device_mode() -> torch.utils._device.DeviceContext | None:
    """Returns the mode that torch.set_default_device keeps at the bottom of this thread's stack."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def exclude_from_dynamo(code: CodeType, recursive: bool) -> None:
    """Have Dynamo run frames of `code` eagerly. The functions that it calls are still compiled, unless `recursive`."""
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if recursive else action.DEFAULT)
    frames.set_code_exec_strategy(code, strategy)


def wrap_function_apply() -> None:
    """From torch 2.14 Function.apply is a built-in, which has no code object to instrument.

    This adds a Python wrapper.
    """
    if isinstance(builtin_apply := vars(torch.autograd.Function)["apply"], classmethod):
        return

    def apply(cls: type, /, *args: object, **kwargs: object) -> object:
        try:
            return builtin_apply.__get__(None, cls)(*args, **kwargs)
        except BaseException as error:
            strip_hook_frames(error)
            raise

    patches.replace_attribute(torch.autograd.Function, "apply", classmethod(apply))
