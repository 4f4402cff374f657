"""Rules that the finite check, the monitor or replay assigns by name. They have no `check` or `pattern`."""

from __future__ import annotations

from gpumon.diagnosis.rule import Rule, SecondaryError


def _create_kind_rule(kind: str, evidence: str, false_alarms: str = "None known.", advice: str | None = None) -> Rule:
    return Rule(kind, kind, evidence, false_alarms, advice)


_OP_SPECIFIC_ADVICE = "the verdict's advice depends on the op"
RULES = (
    Rule(
        "vanished",
        "killed",
        "A process whose exit status is unavailable ends without exit handlers.",
        "It called os._exit.",
    ),
    _create_kind_rule(
        "hang", "No process of the job makes progress.", "A long wait that uses no CPU.", "see the stuck line"
    ),
    Rule(
        "ranks-all-wait",
        "hang",
        "The job hangs, and every rank that was seen waits for other ranks.",
        "A collective that moves a great deal of data slowly.",
        secondary_error=SecondaryError.PEER_WAIT,
    ),
    Rule(
        "rank-never-arrived",
        "hang",
        "Ranks wait in a collective that another has not started.",
        "That rank may only have been slow, as when it saves or evaluates alone.",
        "give every rank the same branches and steps; if this one is only slow, raise the group's timeout",
    ),
    Rule(
        "rank-left-early",
        "collective-mismatch",
        "A rank leaves the process group, or exits, without a collective that others have started.",
        "None known.",
        "give every rank the same number of steps: skip a batch on all ranks or on none, or use DDP's join()",
    ),
    Rule(
        "ranks-part",
        "collective-mismatch",
        "The flight recorder shows different calls under one number, or all ranks wait and one has skipped a batch.",
        "Blame is a heuristic: the ranks that skipped a batch, or the minority, or those with the more unusual call.",
        "make every rank call the same collectives in the same order: skip a batch on all ranks or on none",
    ),
    Rule(
        "node-vanished",
        "killed",
        "The record of one node of several ends abruptly.",
        "Its monitor alone was killed, or lost the shared directory, just before the job failed.",
    ),
    _create_kind_rule(
        "straggler",
        "A warning: a rank spends much longer than the others on loading, or outside the backward pass.",
        "Ranks that have different work by design, as in a pipeline.",
    ),
    _create_kind_rule(
        "stall", "A warning: the job has made no progress for a while.", "A long wait, as for a download."
    ),
    _create_kind_rule(
        "nonfinite-data", "Replay finds the bad value in an input or a weight.", advice="fix or skip the sample"
    ),
    _create_kind_rule(
        "nonfinite-forward", "The loss is non-finite. Replay finds the op that produced it.", advice=_OP_SPECIFIC_ADVICE
    ),
    _create_kind_rule(
        "nonfinite-backward", "The loss is finite, and its gradients are not.", advice=_OP_SPECIFIC_ADVICE
    ),
    _create_kind_rule(
        "nonfinite-update", "The optimizer turns finite gradients into non-finite weights.", advice=_OP_SPECIFIC_ADVICE
    ),
    _create_kind_rule(
        "bad-distribution",
        "Replay finds a distribution's parameter outside its constraint.",
        advice=_OP_SPECIFIC_ADVICE,
    ),
    _create_kind_rule(
        "index-range", "Replay finds the index that is out of range, and its sample.", advice=_OP_SPECIFIC_ADVICE
    ),
    _create_kind_rule(
        "value-range", "Replay finds the value that is out of range, and its sample.", advice=_OP_SPECIFIC_ADVICE
    ),
    _create_kind_rule(
        "exploding-gradients",
        "A warning: the gradient norm stays far above its usual level.",
        "A new phase of training.",
        "lower the learning rate or clip the gradients",
    ),
    _create_kind_rule(
        "loss-spike", "A warning: the loss jumps far beyond its spread.", "One hard batch.", "look at the batch"
    ),
    _create_kind_rule(
        "collapsing-scale", "A warning: a distribution's scale falls towards 0.", "A schedule that lowers it."
    ),
    _create_kind_rule(
        "collapsing-entropy", "A warning: a distribution's entropy falls towards 0.", "A policy that has converged."
    ),
    _create_kind_rule("collapsing-loss-scale", "A warning: GradScaler's scale has fallen below 1."),
    _create_kind_rule("near-overflow", "A warning: a layer's values are near the largest that their dtype holds."),
)
