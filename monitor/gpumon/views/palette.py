"""The colours of the dark and light themes. Red is reserved for faults, so high GPU load is never red."""

from __future__ import annotations

DARK = {
    "page": "#14171f",
    "bar": "#222734",
    "selected": "#2b3550",
    "marked": "#47222b",
    "text": "#d8dee9",
    "dim": "#8b94a7",
    "rule": "#3d4558",
    "accent": "#6cb6ff",
    "band": "#35597f",
    "good": "#6fcf97",
    "warn": "#f2c14e",
    "fault": "#ff7b85",
    "violet": "#c3a6ff",
    "teal": "#5ed4d0",
    "sand": "#e0b48c",
    **{f"heat{level}": colour for level, colour in enumerate(
        ("#5559ad", "#4a74c0", "#3b93bd", "#36b0a8", "#5fc888", "#a8d968", "#f3e566")
    )},
}  # fmt: skip
LIGHT = {
    "page": "#fbfbfd",
    "bar": "#e8ebf2",
    "selected": "#d6e4fb",
    "marked": "#fde0e2",
    "text": "#1f2430",
    "dim": "#5f6879",
    "rule": "#bcc3d1",
    "accent": "#0b62c9",
    "band": "#9cbfe8",
    "good": "#17773f",
    "warn": "#8f5f00",
    "fault": "#c21f32",
    "violet": "#7343cc",
    "teal": "#087880",
    "sand": "#9a5620",
    **{f"heat{level}": colour for level, colour in enumerate(
        ("#b9c24a", "#85bd62", "#4aab82", "#2a9196", "#2c72a0", "#3d509a", "#472a7d")
    )},
}  # fmt: skip
BACKGROUNDS = ("page", "bar", "selected", "marked")
