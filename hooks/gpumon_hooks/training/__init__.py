"""Hooks for a process that has imported torch.

`install` puts the `handlers` on torch's functions, through `instrumentation`. They feed `finite_check`, which checks
every update, and `tape`, which records every step. `cuda` copies tensors to the host without synchronizing.

State has three lifetimes: `process_state` is reset at each install and fork, `thread_state` belongs to one thread, and
a tape `Segment`, an `Update` and a `LayerSample` each belong to one step.
"""
