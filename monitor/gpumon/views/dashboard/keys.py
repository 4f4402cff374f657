"""The key bindings, from which key handling, the hints, the help and the command palette are derived."""

from __future__ import annotations

from typing import NamedTuple

from gpumon.views.styled import ClickAction

# Exceeds the length of any list, so that a move by this row count reaches the first or last row.
MAX_ROW_OFFSET = 1 << 30


class KeyBinding(NamedTuple):
    # The key's display name.
    label: str
    # Maps a Textual key name or a character to an action: the name of a page or controller method, and its arguments.
    # `Controller.dispatch_action` looks the method up by that name.
    actions: dict[str, ClickAction]
    help: str
    # The text in the bottom line. An empty string omits the binding from that line.
    hint: str = ""


def bind_key(label: str, action: ClickAction, help: str, hint: str = "") -> KeyBinding:
    return KeyBinding(label, {label if len(label) == 1 else label.lower(): action}, help, hint)


def bind_horizontal_keys(help: str, hint: str) -> KeyBinding:
    return KeyBinding(
        "←→",
        {
            "left": ("move_horizontally", -1),
            "h": ("move_horizontally", -1),
            "right": ("move_horizontally", 1),
            "l": ("move_horizontally", 1),
        },
        f"{help} (or h, l)",
        hint,
    )


def bind_search_key(subject: str) -> KeyBinding:
    return bind_key("/", ("start_search",), f"Search {subject}", "search")


MOVEMENT = [
    KeyBinding(
        "↑↓",
        {"up": ("move_rows", -1), "k": ("move_rows", -1), "down": ("move_rows", 1), "j": ("move_rows", 1)},
        "Move (or k, j, the wheel)",
    ),
    KeyBinding(
        "PgUp PgDn",
        {
            "pageup": ("move_pages", -1),
            "ctrl+u": ("move_pages", -1),
            "pagedown": ("move_pages", 1),
            "ctrl+d": ("move_pages", 1),
        },
        "Move by a page",
    ),
    KeyBinding(
        "Home End",
        {
            "home": ("move_rows", -MAX_ROW_OFFSET),
            "g": ("move_rows", -MAX_ROW_OFFSET),
            "end": ("move_rows", MAX_ROW_OFFSET),
            "G": ("move_rows", MAX_ROW_OFFSET),
        },
        "Go to the first or the last (or g, G)",
    ),
]
NAVIGATION = [
    KeyBinding("1-8", {str(digit): ("show_page", digit - 1) for digit in range(1, 9)}, "Go to a view"),
    KeyBinding(
        "Tab", {"tab": ("cycle_page", 1), "shift+tab": ("cycle_page", -1)}, "Next view, or with Shift the one before"
    ),
    KeyBinding("Esc", {"escape": ("go_back",)}, "Close, cancel, or clear the search"),
]
PAUSE = bind_key("Space", ("toggle_pause",), "Pause or resume the display; the job goes on", "pause")
SNAPSHOT = bind_key("b", ("save_snapshot",), "Save a bundle of the job as it is now")
REPLAY = bind_key("r", ("start_replay",), "Replay the failing step", "replay")
BUNDLES = KeyBinding("[ ]", {"[": ("switch_source", -1), "]": ("switch_source", 1)}, "Another bundle", "bundle")
ALWAYS_ENABLED = [
    bind_key("t", ("toggle_theme",), "Switch between the dark and the light theme"),
    KeyBinding("Ctrl-P", {"ctrl+p": ("open_palette",), ":": ("open_palette",)}, "The command palette (or :)"),
    KeyBinding("?", {"?": ("toggle_help",), "f1": ("toggle_help",)}, "Help", "help"),
    KeyBinding("q", {"q": ("request_exit",), "ctrl+c": ("request_exit",)}, "Quit", "quit"),
]
