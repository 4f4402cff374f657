"""Runs a bundle's failing step again, in a child process under the job's Python.

`bundle` reads the tape. `analysis` checks every op and explains the first invalid result. `engine` rebuilds the step
and runs it. `tools` implements --pdb, --source, --minimize and --export. `sandbox` withholds the step's side effects.
Like the hooks, this imports only the standard library and torch.
"""
