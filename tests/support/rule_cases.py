"""For each rule, a log that fires it and a near miss that does not. The expected rules are model-labelled."""

from support.log_reading import (
    format_kernel_assert,
    format_nccl_timeout,
    format_steps,
    format_traceback,
    read_log,
)

LIB = "/opt/lib/python3.11"
CANCELLED = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T14:12:01{} ***\n"
XID = "[ 812.100] NVRM: Xid (PCI:0000:3b:00): {}, pid=4112, name=python, details\n"
EXIT = "failed (exitcode: {}) local_rank: 1 (pid: 9) of binary: /opt/bin/python\n"
PARAMETER = (
    "ValueError: Expected parameter {} (Tensor of shape (2,)) of distribution Family(x: torch.Size([2])) to satisfy"
    " the constraint {}, but found invalid values:\ntensor([{}])"
)
DUMP = 'Fatal Python error: Segmentation fault\n\nStack (most recent call first):\n  File "{}", line 9 in {}\n'
OLD_DRIVER = "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 11040).\n"
OLD_BUILD = "NVIDIA H100 with CUDA capability sm_90 is not compatible with the current PyTorch installation.\n"
OLD_BUILD_NEW_FORMAT = "UserWarning: Found GPU0 NVIDIA B200 which is of compute capability (CC) 10.0.\n"


def format_runtime_error(message, *inner_frames):
    return format_traceback(f"RuntimeError: {message}", *inner_frames)


def format_gpu_oom(requested=2, free=1, allocated=21.5, unused=0.5):
    return format_traceback(
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested:.2f} GiB. GPU 0 has a total"
        f" capacity of 24.00 GiB of which {free:.2f} GiB is free. Of the allocated memory {allocated:.2f} GiB is"
        f" allocated by PyTorch, and {unused:.2f} GiB is reserved by PyTorch but unallocated."
    )


DEVICE_ASSERT = format_runtime_error("CUDA error: device-side assert triggered")
BLAS = format_runtime_error("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`")
DNN = format_runtime_error("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")
NO_GPU = format_runtime_error("No CUDA GPUs are available")
INITIALIZATION_ERROR = "CUDA error: initialization error"
FEEDER = f"{LIB}/multiprocessing/queues.py:_feed"
SHAPES = format_runtime_error("mat1 and mat2 shapes cannot be multiplied (2x3 and 2x3)")
DEVICES = format_runtime_error(
    "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
)
DTYPES = format_runtime_error("mat1 and mat2 must have the same dtype, but got Double and Float")
IN_PLACE = format_runtime_error(
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)
BACKWARD_TWICE = format_runtime_error("Trying to backward through the graph a second time")
DAMAGED_CHECKPOINT = format_runtime_error(
    "PytorchStreamReader failed reading zip archive: failed finding central directory"
)
MISSING_KEYS = format_runtime_error(
    'Error(s) in loading state_dict for Net:\n\tMissing key(s) in state_dict: "weight".'
)
NO_SPACE = format_traceback("OSError: [Errno 28] No space left on device")
SHM_FULL = format_runtime_error("unable to write to file </torch_41_2_0>: No space left on device (28)")
PEER = format_runtime_error("[gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:12487")
NCCL = format_traceback("torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error")
PORT = format_traceback("OSError: [Errno 98] Address already in use")
ILLEGAL_ACCESS = format_runtime_error("CUDA error: an illegal memory access was encountered")
ORDINAL = format_runtime_error("CUDA error: invalid device ordinal")
PICKLE = "TypeError: cannot pickle '_thread.lock' object"


def format_device_assert(condition):
    return format_kernel_assert(condition) + DEVICE_ASSERT


RULE_CASES = {
    "xid": (
        XID.format(79) + format_runtime_error("CUDA error: unspecified launch failure"),
        XID.format(31) + ILLEGAL_ACCESS,
    ),
    "gpu-fault-reported": (format_runtime_error("CUDA error: uncorrectable ECC error encountered"), ILLEGAL_ACCESS),
    "time-limit": ("Terminated\n" + CANCELLED.format(" DUE TO TIME LIMIT"), CANCELLED.format("")),
    "preempted": (CANCELLED.format(" DUE TO PREEMPTION"), CANCELLED.format(" DUE TO TIME LIMIT")),
    "node-failure": (CANCELLED.format(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), CANCELLED.format("")),
    "job-cancelled": (CANCELLED.format(""), CANCELLED.format(" DUE TO PREEMPTION")),
    "hang-up": (read_log("ranks_hangup"), read_log("ranks_hangup").replace("signal: 1", "signal: 15")),
    "terminated": (read_log("ranks_hangup").replace("signal: 1", "signal: 15"), read_log("ranks_index")),
    "out-of-memory-killer": (
        "job.sh: line 9: 4112 Killed      python train.py\nslurmstepd: error: Detected 1 oom_kill event in StepId=7.\n",
        '"OOMKilled": false\nKilled\n',
    ),
    "probably-out-of-memory": (read_log("ranks_kill"), "Killed 3 idle workers\n" + EXIT.format(1)),
    "shared-memory-full": (SHM_FULL, NO_SPACE),
    "bus-error-in-worker": (EXIT.format(-7), "Bus error (core dumped)\n"),
    "allocation-failed": (
        format_traceback("MemoryError"),
        format_traceback("ImportError: cannot allocate memory in static TLS block"),
    ),
    "cannot-start-thread": (
        format_runtime_error("can't start new thread"),
        format_runtime_error("threads can only be started once"),
    ),
    "too-many-open-files": (read_log("loader_files"), NO_SPACE),
    "descriptor-not-received": (
        format_runtime_error("received 0 items of ancdata"),
        format_runtime_error("unable to open shared memory object </torch_41_2> in read-write mode"),
    ),
    "disk-full": (
        NO_SPACE,
        format_traceback("OSError: [Errno 28] No space left on device: inotify watch limit reached"),
    ),
    "checkpoint-write": (read_log("save"), DAMAGED_CHECKPOINT),
    "gpu-request-rejected": (
        format_traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."),
        format_gpu_oom(),
    ),
    "other-index": (
        format_kernel_assert("dstIndex < dstAddDimSize") + DEVICE_ASSERT,
        format_kernel_assert("index out of bounds: 0 <= tmp4 < 1000") + DEVICE_ASSERT,
    ),
    "gpu-memory-taken": (format_gpu_oom(allocated=4), format_gpu_oom()),
    "gpu-memory-fragmented": (format_gpu_oom(allocated=17, unused=5), format_gpu_oom()),
    "gpu-memory-too-small": (format_gpu_oom(), format_gpu_oom(allocated=4)),
    "gpu-out-of-memory": (
        format_traceback(
            "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9"
        ),
        format_traceback(
            "ResourceExhaustedError: OOM when allocating tensor with shape[9] on /job:localhost/device:CPU:0"
        ),
    ),
    "cuda-after-fork": (
        format_runtime_error(INITIALIZATION_ERROR, f"{LIB}/multiprocessing/popen_fork.py:_launch"),
        format_runtime_error(INITIALIZATION_ERROR),
    ),
    "build-predates-card": (OLD_BUILD + DNN, DNN),
    "driver-too-old": (OLD_DRIVER + NO_GPU, OLD_DRIVER + SHAPES),
    "driver-mismatch": ("Failed to initialize NVML: Driver/library version mismatch\n", NO_GPU),
    "cpu-only-build": (format_traceback("AssertionError: Torch not compiled with CUDA enabled"), NO_GPU),
    "no-gpu-visible": (NO_GPU, OLD_DRIVER + NO_GPU),
    "wrong-device-number": (ORDINAL, DEVICES),
    "gpu-busy": (format_runtime_error("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), ORDINAL),
    "cuda-library-missing": (
        format_traceback("ImportError: libcudnn.so.9: cannot open shared object file: No such file or directory"),
        format_traceback("ImportError: libGL.so.1: cannot open shared object file: No such file or directory"),
    ),
    "nan-probabilities": (
        format_runtime_error("invalid multinomial distribution (encountering probability entry < 0)"),
        format_runtime_error("invalid multinomial distribution (sum of probabilities <= 0)"),
    ),
    "zero-probabilities": (format_device_assert("sum > accZero"), format_device_assert("val >= zero")),
    "label-out-of-range": (
        format_device_assert("t >= 0 && t < n_classes"),
        format_traceback("IndexError: list index out of range"),
    ),
    "embedding-index": (format_kernel_assert("srcIndex < srcSelectDimSize") + BLAS, BLAS),
    "gather-index": (
        format_device_assert("idx_dim >= 0 && idx_dim < index_size"),
        format_device_assert("srcIndex < srcSelectDimSize"),
    ),
    "tensor-index": (
        format_traceback("IndexError: index 9 is out of bounds for dimension 0 with size 3"),
        format_traceback("IndexError: index 9 is out of bounds for axis 0 with size 3"),
    ),
    "compiled-index": (
        format_device_assert("index out of bounds: 0 <= tmp4 < 10"),
        format_device_assert('-sizes[i] <= index && index < sizes[i] && "index out of bounds"'),
    ),
    "bce-input": (
        format_device_assert("input_val >= zero && input_val <= one"),
        format_device_assert("target_val >= zero"),
    ),
    "bce-target": (
        format_runtime_error("all elements of target should be between 0 and 1"),
        format_device_assert("input_val >= zero"),
    ),
    "bernoulli-probability": (format_device_assert("0 <= p4 && p4 <= 1"), format_device_assert("val >= zero")),
    "kernel-assert": (format_device_assert("rows > 0"), DEVICE_ASSERT),
    "assert-without-text": (DEVICE_ASSERT, format_device_assert("t >= 0 && t < n_classes")),
    "illegal-access": (ILLEGAL_ACCESS, "Illegal instruction (core dumped)\n"),
    "dead-context": (format_runtime_error("CUDA error: unspecified launch failure"), ORDINAL),
    "library-cannot-start": (BLAS, format_kernel_assert("srcIndex < srcSelectDimSize") + BLAS),
    "library-error": (DNN, OLD_BUILD_NEW_FORMAT + DNN),
    "nan-parameter": (read_log("spawned"), format_traceback(PARAMETER.format("scale", "GreaterThan(0.0)", "-1., 1."))),
    "simplex-rounding": (
        format_traceback(PARAMETER.format("probs", "Simplex()", "0.4990, 0.5000")),
        format_traceback(PARAMETER.format("probs", "Simplex()", "-0.5000, 1.5000")),
    ),
    "invalid-parameter": (
        format_traceback(PARAMETER.format("scale", "GreaterThan(0.0)", "-1., 1.")),
        read_log("spawned"),
    ),
    "outside-support": (
        format_traceback(
            "ValueError: Expected value argument (Tensor of shape (2,)) to be within the support (Boolean())"
        ),
        read_log("spawned"),
    ),
    "nan-deviation": (
        format_runtime_error("normal expects all elements of std >= 0.0"),
        format_traceback("ValueError: std must be given"),
    ),
    "loss-scale-at-minimum": (
        format_traceback(
            "Exception: Current loss scale already at minimum - cannot decrease scale anymore. Exiting run."
        ),
        "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 0.0625\n",
    ),
    "nan-in-backward": (read_log("anomaly"), IN_PLACE),
    "nan-gradient-norm": ("grad_norm: 1.5\n" + "grad_norm: nan\n" * 10, "grad_norm: 1.5\n" + "grad_norm: inf\n" * 4),
    "nan-weights": (
        format_traceback("ValueError: the weights contain NaN"),
        format_traceback("ValueError: the weights are missing"),
    ),
    "nan-input": (
        format_traceback("ValueError: Input X contains NaN."),
        format_traceback("ValueError: Input X is empty."),
    ),
    "nan-loss": (format_steps(5) + format_steps(5, "nan"), format_steps(5) + format_steps(5, "nan") + format_steps(1)),
    "collective-mismatch": (
        format_nccl_timeout(0) + format_nccl_timeout(1, "BROADCAST"),
        format_nccl_timeout(0) + format_nccl_timeout(1),
    ),
    "collective-timeout": (read_log("ranks_stall"), read_log("ranks_index")),
    "port-in-use": (PORT, PEER),
    "rendezvous-failed": (
        format_traceback("DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 joined."),
        PORT,
    ),
    "peer-closed": (PEER, format_traceback("requests.exceptions.ConnectionError: Connection reset by peer")),
    "nccl-error": (NCCL, format_nccl_timeout(0)),
    "unused-parameters": (
        format_runtime_error("Expected to have finished reduction in the prior iteration"),
        BACKWARD_TWICE,
    ),
    "gpu-tensor-in-queue": (
        format_runtime_error("CUDA error: invalid argument", FEEDER),
        format_traceback(PICKLE, FEEDER),
    ),
    "message-dropped": (format_traceback(PICKLE, FEEDER), format_traceback(PICKLE)),
    "missing-main-guard": (
        format_runtime_error(
            "\n    An attempt has been made before the\n    current process has finished its bootstrapping phase."
        ),
        format_traceback(PICKLE),
    ),
    "cannot-pickle": (format_traceback(PICKLE), DAMAGED_CHECKPOINT),
    "worker-died": (
        format_traceback("EOFError", f"{LIB}/multiprocessing/connection.py:_recv"),
        format_traceback("EOFError"),
    ),
    "launcher-report": (format_traceback("ray.tune.error.TuneError: Trials did not complete"), SHAPES),
    "device-mismatch": (DEVICES, DTYPES),
    "dtype-mismatch": (DTYPES, DEVICES),
    "dtype-unsupported": (
        format_runtime_error("\"addmm_impl_cpu_\" not implemented for 'Half'"),
        format_traceback("NotImplementedError"),
    ),
    "shape-mismatch": (SHAPES, DTYPES),
    "batch-of-one": (format_traceback("ValueError: Expected more than 1 value per channel when training"), SHAPES),
    "modified-in-place": (IN_PLACE, BACKWARD_TWICE),
    "backward-twice": (BACKWARD_TWICE, IN_PLACE),
    "checkpoint-damaged": (DAMAGED_CHECKPOINT, MISSING_KEYS),
    "checkpoint-mismatch": (MISSING_KEYS, DAMAGED_CHECKPOINT),
    "missing-module": (
        format_traceback("ModuleNotFoundError: No module named 'apex'"),
        format_traceback("ImportError: cannot import x"),
    ),
    "macos-proxy-after-fork": (
        DUMP.format(f"{LIB}/urllib/request.py", "proxy_bypass_macosx_sysconf"),
        DUMP.format(f"{LIB}/urllib/request.py", "urlopen"),
    ),
    "macos-objc-after-fork": (
        "objc[41]: +[X initialize] may be in progress in another thread when fork() was called. Crashing instead.",
        "objc[41]: Class X is implemented in both a and b.\nAbort trap: 6\n",
    ),
    "heap-corruption": ("free(): invalid pointer\nAborted (core dumped)\n", "Aborted (core dumped)\n"),
    "illegal-instruction": ("Illegal instruction (core dumped)\n", "Segmentation fault (core dumped)\n"),
    "segfault": (read_log("ranks_segv"), "Segmentation faults so far: 0\n"),
    "abort": ("terminate called without an active exception\n", "Aborted the download\n"),
    "killed": (EXIT.format(-10), EXIT.format(-9)),
    "failing-status": (EXIT.format(3), "Process finished with exit code 0\n"),
}
