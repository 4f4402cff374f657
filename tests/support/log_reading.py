"""Reads a log in this process, as `gpumon explain` does."""

from gpumon.logs import reading
from gpumon.logs.log_match import ScanResult
from gpumon.logs.scanner import BLOCK_BYTES, Scanner
from support.paths import LOGS


def explain_logs(*logs, block_size=BLOCK_BYTES):
    scanners = [Scanner(ScanResult(f"{index}.log")) for index in range(len(logs))]
    for scanner, log in zip(scanners, logs, strict=True):
        data = log if isinstance(log, bytes) else log.encode()
        for start in range(0, len(data), block_size):
            scanner.feed(data[start : start + block_size])
        scanner.close()
    return reading.build_verdict(scanners)


def read_log(name):
    """Returns the real output of a small job with an injected fault (torch 2.13, CPU), with directories renamed."""
    return (LOGS / f"{name}.log").read_text()


def format_traceback(error, *inner_frames, prefix="", outermost="<module>"):
    """Returns a traceback. Each of `inner_frames` is the `file:function` of a frame below the script's frame."""
    lines = ["Traceback (most recent call last):", f'  File "/job/train.py", line 7, in {outermost}', "    step()"]
    for file, function in (frame.split(":") for frame in inner_frames):
        lines += [f'  File "{file}", line 30, in {function}', "    work()"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, *error.split("\n")])


def format_steps(count, loss="0.51"):
    return "".join(f"step {step} loss {loss}\n" for step in range(count))


def format_kernel_assert(condition):
    return f"Kernel.cu:90: kernel: block: [0,0,0], thread: [3,0,0] Assertion `{condition}` failed.\n"


def format_nccl_timeout(rank, op="ALLREDUCE"):
    return (
        f"[rank{rank}]:[E102 14:12:01.123456789 ProcessGroupNCCL.cpp:607] [Rank {rank}] Watchdog caught collective"
        f" operation timeout: WorkNCCL(SeqNum=9, OpType={op}, Timeout(ms)=600000) ran for 600001 milliseconds\n"
    )


def get_finding_text(finding):
    return " ".join([finding.summary, *finding.evidence, finding.advice or ""])
