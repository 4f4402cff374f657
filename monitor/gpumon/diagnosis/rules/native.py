"""Rules for crashes in native code, and for signals and exit statuses with no other evidence."""

from __future__ import annotations

import signal

from gpumon.diagnosis.rule import Rule, RuleMatch, SecondaryError
from gpumon.diagnosis.rule_context import RuleContext

_NATIVE_CALL_ADVICE = "check what this line passes to native code, and that the library fits your Python and torch"
_UNSEEN_STACK = "the Python line that crashed"


def _check_proxy_lookup(context: RuleContext) -> RuleMatch | None:
    frame = context.find_frame(r":(?:proxy_bypass|getproxies)_macosx_sysconf") if context.signal else None
    if frame is None:
        return None
    fork_evidence = ["the stack shows that the process was forked"] if context.find_frame(r"popen_fork\.py") else []
    return RuleMatch([f"it crashed in {frame[2]}, which asks macOS for its proxy settings", *fork_evidence])


def _check_crash(context: RuleContext, original_kind: str) -> RuleMatch | None:
    if context.incident.original_kind != original_kind:
        return None
    if context.incident.stack:
        return RuleMatch(advice=_NATIVE_CALL_ADVICE)
    return RuleMatch(unseen=_UNSEEN_STACK)


def _check_killed(context: RuleContext) -> RuleMatch | None:
    if context.incident.original_kind != "killed" or context.signal is None:
        return None
    if context.signal != signal.SIGKILL:
        return RuleMatch()
    if context.resources.get("oom_kills") == 0:
        evidence = ["the kernel counted no out-of-memory kill, so it was not that"]
        return RuleMatch(evidence, advice="look for a limit in the scheduler's log, or for whoever ran kill -9")
    return RuleMatch(
        advice="look for the kernel's out-of-memory killer in dmesg, and for limits in the scheduler's log"
    )


RULES = (
    Rule(
        "macos-proxy-after-fork",
        "segfault",
        "A crash inside urllib's lookup of macOS's proxy settings.",
        "None known.",
        'start workers with "spawn" instead of fork, or set no_proxy="*"',
        check=_check_proxy_lookup,
        likely="the process was forked, and macOS's system frameworks are not safe after a fork",
    ),
    Rule(
        "macos-objc-after-fork",
        "abort",
        "The Objective-C runtime aborts a forked child.",
        "None known.",
        'start workers with "spawn" instead of fork',
        r"in progress in another thread when fork\(\) was called",
    ),
    Rule(
        "heap-corruption",
        "abort",
        "glibc's allocator detects corrupted heap metadata.",
        "None known.",
        "suspect a native extension that was built for another torch or NumPy; the damage was done before this line",
        r"double free or corruption|(?:free|malloc|realloc|munmap_chunk)\(\): [a-z]|corrupted (?:size|double-linked)",
    ),
    Rule(
        "illegal-instruction",
        "segfault",
        "SIGILL (exit -4 or 132).",
        "Compilers also use an illegal instruction as a trap.",
        "install builds that fit this CPU, or rebuild them on it",
        check=lambda context: RuleMatch() if context.signal == signal.SIGILL else None,
        likely="a library was built for instructions that this CPU lacks, such as AVX",
    ),
    Rule(
        "segfault",
        "segfault",
        "SIGSEGV, SIGBUS or SIGFPE, with no better explanation.",
        "Memory may have been corrupted long before the line that crashed.",
        check=lambda context: _check_crash(context, "segfault"),
    ),
    Rule(
        "abort",
        "abort",
        "SIGABRT or an uncaught C++ exception, with no better explanation.",
        "None known.",
        check=lambda context: _check_crash(context, "abort"),
    ),
    Rule("killed", "killed", "Any other signal.", "None known.", check=_check_killed),
    Rule(
        "failing-status",
        "exit",
        "A failing exit status, with no exception or crash seen.",
        "None known.",
        check=lambda context: RuleMatch() if context.incident.original_kind == "exit" else None,
        unseen="why it failed",
        secondary_error=SecondaryError.LAUNCHER,
    ),
)
