"""Numbers and users' names, as text that matplotlib draws literally."""

from typing import Any

from matplotlib import font_manager, rcParams

#: Arguments for any text with a user's words in it, in which "$" is not the start of a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def legible(text: str, width: int) -> str:
    """Escape what the fonts cannot draw, and cut the middle out of what is too long."""
    fonts = [
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        for family in rcParams["font.family"]
    ]
    text = "".join(
        letter
        if letter.isprintable() and any(font.get_char_index(ord(letter)) for font in fonts)
        else ascii(letter)[1:-1]
        for letter in text
    )
    head = width // 3
    return text if len(text) <= width else f"{text[:head]}...{text[head + 3 - width :]}"


def in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{number(count)} TB"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def share_of_raw(stored: int, raw: int) -> str:
    if stored < 0.995 * raw:
        return f" ({100 * stored / raw:.2g}% of raw)"
    return f" ({stored / raw:,.2f} times raw)" if raw else ""
