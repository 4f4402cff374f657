"""Installs the handlers on torch's functions, and resets their state at forks and thread exits."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import torch
from torch.utils.data import _utils, dataloader

from gpumon_hooks.process import exceptions, guard, lifecycle
from gpumon_hooks.process.guard import get_message, report_unchecked
from gpumon_hooks.process.import_hooks import call_on_import
from gpumon_hooks.settings import config
from gpumon_hooks.training import instrumentation, process_state, progress, thread_state, torch_private
from gpumon_hooks.training.cuda import forks, memory
from gpumon_hooks.training.finite_check import failure_context, update_check
from gpumon_hooks.training.handlers import (
    calls,
    distributions,
    graphs,
    late_attach,
    loading,
    manual_update,
    optimization,
)
from gpumon_hooks.training.instrumentation import instrument
from gpumon_hooks.training.metrics import layer_sampling
from gpumon_hooks.training.tape import (
    mode,
    recorder,
)

_REPLAY_SUBJECT = "the op and line behind a NaN, and updates made without torch.optim; no step is recorded for replay"


def install(mid_step: bool) -> None:
    late_attach.begin_attach(mid_step)
    instrumentation.install()
    distributions.reset_instrumented_classes()
    process_state.reset_all()
    exceptions.state.capture_failure_context = functools.partial(
        failure_context.capture_exception_context, flush_checks=update_check.flush_pending_checks
    )
    exceptions.state.is_step_error = failure_context.is_step_error
    lifecycle.state.after_fork.append(_reset_after_fork)
    lifecycle.state.before_thread_end.append(_finish_thread)
    lifecycle.state.before_detach.append(late_attach.begin_detach)
    guard.on_device_error[:] = recorder.freeze_recorder, progress.stop_counting
    _install_feature(_instrument_cuda, "forks after CUDA has started, and GPU memory growth", disables_tape=False)
    _install_feature(_instrument_graphs, "steps that run inside a CUDA graph", disables_tape=False)
    _install_feature(_instrument_ranks, "ranks and their collectives", disables_tape=False)
    _install_feature(_instrument_modules, "the statistics of layers")
    _install_feature(_instrument_backward, "losses, for NaN and infinity")
    _install_feature(_instrument_gradient_tools, "the gradient norm before clipping")
    _install_feature(_instrument_scaler, "the loss scale of GradScaler, and the updates that it skips")
    _install_feature(_instrument_distributions, "the parameters of distributions")
    _install_feature(_instrument_loading, "which samples a batch holds")
    _install_feature(_instrument_for_tape, _REPLAY_SUBJECT)
    call_on_import("torch._dynamo.eval_frame", lambda _: _install_feature(_instrument_compiled_calls, _REPLAY_SUBJECT))
    # Last: in a job that is already training, the end of an update enables the other handlers.
    _install_feature(_instrument_updates, "losses, gradients and weights, for NaN and infinity; steps are not counted")
    if (worker := torch.utils.data.get_worker_info()) is not None:
        loading.register_worker(worker.id)


def _install_feature(install_handlers: Callable[[], None], subject: str, disables_tape: bool = True) -> None:
    """If `install_handlers` fails, reports `subject` as not checked.

    `disables_tape` is true where the tape's mode could change the job without these handlers.
    """
    try:
        install_handlers()
    except Exception as error:
        reason = f"torch {torch.__version__} is not as expected: {get_message(error)}"
        report_unchecked(subject, reason)
        if disables_tape and config.records_calls:
            config.fall_back_to_light()
            mode.disable_mode()
            report_unchecked(_REPLAY_SUBJECT, reason)


def _instrument_cuda() -> None:
    instrument(torch.cuda.is_available, forks.record_probe, (), nested_calls=True)
    # torch runs these when the job initialises CUDA, and not before.
    torch_private.call_on_cuda_init(guard.guarded(forks.record_initialisation))
    torch_private.call_on_cuda_init(guard.guarded(memory.observe_out_of_memory))


def _instrument_graphs() -> None:
    graph = torch.cuda.CUDAGraph
    instrument(graph.capture_begin, graphs.handle_capture_begin, ("self",))
    instrument(graph.capture_end, graphs.handle_capture_end, ())
    instrument(graph.replay, graphs.handle_replay, ("self",))


def _instrument_ranks() -> None:
    if torch.distributed.is_available():
        from gpumon_hooks.training.distributed import membership

        membership.install()


def _instrument_modules() -> None:
    module = torch.nn.Module
    layer_sampling.LayerSample.module_hook = instrument(module._wrapped_call_impl, calls.handle_module_call)
    for rewrite in (module._apply, module.load_state_dict):
        instrument(rewrite, calls.handle_weight_rewrite, ("self",))
    instrument(module.train, calls.handle_train, ("self", "mode"))
    instrument(torch.utils.swap_tensors, calls.handle_swap_tensors, (), nested_calls=True)


def _instrument_backward() -> None:
    for function in (torch.Tensor.backward, torch.autograd.backward):
        optimization.instrument_backward(function)
    for owner in (torch.nn.Module, torch.optim.Optimizer):
        instrument(owner.zero_grad, calls.handle_zero_grad, ("self", "set_to_none"))


def _instrument_gradient_tools() -> None:
    for name in ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_"):
        instrument(getattr(torch.nn.utils, name), calls.GradientUtilityHandler(name))


def _instrument_scaler() -> None:
    scaler = torch.amp.GradScaler
    instrument(scaler.scale, optimization.handle_scaler_scale, ("self", "outputs"))
    instrument(scaler._unscale_grads_, optimization.handle_scaler_unscale, ("optimizer", "inv_scale"))
    instrument(scaler.step, optimization.handle_scaler_step, ("self",))
    instrument(scaler._maybe_opt_step, optimization.handle_maybe_opt_step, ("self", "optimizer"))
    instrument(scaler.update, optimization.handle_scaler_update, ("self",))


def _instrument_distributions() -> None:
    names = "self", "batch_shape", "event_shape", "validate_args"
    instrument(torch.distributions.Distribution.__init__, distributions.handle_init, names, nested_calls=True)


def _instrument_updates() -> None:
    step = torch.optim.Optimizer.profile_hook_step
    hook = instrument(step, optimization.handle_optimizer_step, ("args", "kwargs"), inner="wrapper", nested_calls=True)
    torch_private.exclude_from_dynamo(hook.code, recursive=False)


def _instrument_loading() -> None:
    iterator = dataloader._BaseDataLoaderIter
    instrument(iterator.__next__, loading.handle_next_batch)
    instrument(iterator._next_index, loading.handle_next_index, ("self",), nested_calls=True)
    instrument(iterator._reset, loading.handle_reset, ("self",), nested_calls=True)
    instrument(_utils.fetch._MapDatasetFetcher.fetch, loading.handle_fetch, nested_calls=True)
    instrument(_utils.fetch._BaseDatasetFetcher.__init__, loading.handle_fetcher_init, (), nested_calls=True)
    instrument(_utils.worker._worker_loop, loading.handle_worker_loop, ("worker_id",), nested_calls=True)


def _instrument_for_tape() -> None:
    if not config.records_calls:
        return
    nn = torch.nn
    instrument(torch.optim.Optimizer.__init__, calls.handle_optimizer_init, ())
    torch_private.wrap_function_apply()
    instrument(torch.autograd.Function.apply, calls.handle_custom_function)
    for attention in (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer):
        instrument(attention.forward, calls.handle_attention_forward)
    # set_default_device rearranges the mode stack.
    for function in (
        nn.Module.state_dict,
        dataloader.DataLoader.__iter__,
        torch.load,
        torch.set_default_device,
    ):
        instrument(function, calls.handle_unrecorded_call, ())
    instrument(torch.save, calls.handle_save, ())


def _instrument_compiled_calls() -> None:
    context_call = sys.modules["torch._dynamo.eval_frame"]._TorchDynamoContext.__call__
    instrument(context_call, calls.handle_compiled_call, ("fn", "args", "kwargs"), inner="compile_wrapper")


def _reset_after_fork() -> None:
    """A child inherits its parent's mappings, and must never write to them."""
    mode.disable_mode()
    thread_state.reset_thread()
    thread_state.threads.clear()
    thread_state.end_attach_wait()
    config.is_late_install = False
    process_state.reset_all()


def _finish_thread() -> None:
    # A mode left on the stack would be released after the interpreter has destroyed the thread's state.
    mode.disable_mode()
    if (check := update_check.check_slot.local.value) is not None:
        with torch_private.no_torch_functions():
            manual_update.end_step()
            check.finish()
            distributions.flush()
            layer_sampling.flush()
    recorder.release_recorder()
