"""Pruning a source file to the statements that a bundle needs."""

import ast
import textwrap

from gpumon.forensics import pruning
from gpumon.replay.edited_sources import find_edited_files

SOURCE = textwrap.dedent('''\
    """A private docstring."""
    import torch
    SCALE = 2 * 3
    UNUSED = 4
    # A private comment.
    class Net:
        private_field: int = 1
        @staticmethod
        def forward(x):
            text = """
            # not a comment
            """
            return x * SCALE
    @decorate
    def private_function():
        return "private"
    for step in steps:
        private_call(
            "private"
        )
        if step: loss = run(step); other = 1
        elif private_flag:
            private_call("other")
    ''')


def test_pruning_keeps_line_numbers_syntax_and_the_needed_statements():
    pruned = pruning.prune_source(SOURCE, {21}, {"Net.forward"})
    ast.parse(pruned)
    pairs = enumerate(zip(SOURCE.split("\n"), pruned.split("\n"), strict=True), 1)
    kept = [number for number, (original, line) in pairs if line and line == original]
    assert kept == [2, 3, 6, 8, 9, 10, 11, 12, 13, 17, 21]
    assert "private" not in pruned


def test_omitted_statements_count_as_edits_only_if_they_have_changed(tmp_path):
    sources = {"/job/train.py": pruning.prune_source(SOURCE, {21}, {"Net.forward"})}
    (tmp_path / "train.py").write_text(SOURCE)
    assert find_edited_files(sources, tmp_path) == {}
    (tmp_path / "train.py").write_text("\n\n" + SOURCE.replace("UNUSED = 4", "UNUSED = 5"))
    recorded_text = find_edited_files(sources, tmp_path)["/job/train.py"]["recorded_text"]
    assert recorded_text == SOURCE.replace("UNUSED = 4", "pass").replace("# A private comment.", "")


def test_pruned_sources_of_two_nodes_merge_unless_their_versions_differ():
    first, second = (pruning.prune_source(SOURCE, {number}, ()) for number in (16, 21))
    assert pruning.merge_pruned(first, second) == pruning.prune_source(SOURCE, {16, 21}, ())
    assert pruning.merge_pruned(first, second.replace("import torch", "import jax")) == first
