"""The tools for a step that replays: --pdb, --source, --minimize and --export."""
