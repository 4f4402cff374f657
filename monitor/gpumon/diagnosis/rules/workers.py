"""Rules for workers, queues, and the parents and launchers that only report a child's failure."""

from __future__ import annotations

from gpumon.diagnosis.rule import Rule, RuleMatch, SecondaryError
from gpumon.diagnosis.rule_context import RuleContext
from gpumon_hooks.formats import events

MISSING_MAIN_GUARD = "finished its bootstrapping phase"
WORKER_DIED_PATTERN = (
    r"DataLoader worker \(pid|BrokenProcessPool|TerminatedWorkerError|Pin memory thread exited|WorkerCrashedError"
    r"|RayActorError|ActorDiedError"
)
CHILD_FAILED_PATTERN = (
    r"^(?:ChildFailedError|CalledProcessError|ProcessExitedException|TuneError|TrainingFailedError|EngineDeadError)"
    r"|[Ss]ee (?:the )?(?:root cause|stack trace|errors?|logs?) \(?above"
)


def _check_feeder_error(context: RuleContext) -> RuleMatch | None:
    is_dropped = context.incident.disposition == events.LOST_MESSAGE
    return RuleMatch(["it was raised in a queue's feeder thread (_feed), while pickling"]) if is_dropped else None


def _check_worker_died(context: RuleContext) -> RuleMatch | None:
    is_generic_error = context.text.startswith(("EOFError", "BrokenPipe", "Connection", "FileNotFound"))
    return RuleMatch() if not is_generic_error or context.find_frame(r"multiprocessing/connection\.py") else None


RULES = (
    Rule(
        "gpu-tensor-in-queue",
        "cuda-fork",
        "A CUDA error while a queue's feeder thread pickles a message.",
        "None known.",
        "move the data to the CPU before putting it on the queue",
        r"CUDA|cuda|GpuArray",
        _check_feeder_error,
        likely="a GPU tensor was read from a thread or a forked process that has no CUDA context for it",
    ),
    Rule(
        "message-dropped",
        "exception",
        "Any other error in a queue's feeder thread. The sender is not notified.",
        "None known.",
        "send only what can be pickled; the receiver may be waiting for this message",
        check=_check_feeder_error,
    ),
    Rule(
        "missing-main-guard",
        "exception",
        "A spawn or forkserver child starts another process while it imports the main module.",
        "None known.",
        'put the script\'s work under `if __name__ == "__main__":`; from Python 3.14, Linux needs this too',
        MISSING_MAIN_GUARD,
        summary="the script has no main guard, so each worker runs it again while importing it",
    ),
    Rule(
        "cannot-pickle",
        "exception",
        "An object cannot be pickled.",
        "None known.",
        "define functions and classes at the top of a module, and open files and locks inside the worker",
        r"[Cc]an(?:'|no)t (?:pickle|get local object)",
    ),
    Rule(
        "worker-died",
        "exception",
        "A DataLoader, a pool, a pipe or Ray detects a worker's exit. The worker's own failure outranks it.",
        "None known.",
        "look for the worker's own error; num_workers=0 brings a DataLoader's into the main process",
        rf"{WORKER_DIED_PATTERN}|^(?:EOFError|BrokenPipeError|ConnectionRe\w+Error|FileNotFoundError)",
        _check_worker_died,
        unseen="why the worker ended",
        secondary_error=SecondaryError.LOST_PEER,
    ),
    Rule(
        "launcher-report",
        "exception",
        "torchrun, accelerate, spawn, Ray Tune or subprocess reports a failed child. Any real failure outranks it.",
        "None known.",
        "look for the child's own error, further up or in its own log",
        CHILD_FAILED_PATTERN,
        unseen="why the child failed",
        secondary_error=SecondaryError.LAUNCHER,
    ),
)
