"""How far Sidestep may go."""

import enum


class Mode(enum.IntEnum):
    """Ordered from the weakest, so that `min` gives the mode in force."""

    DISABLED = 0
    OBSERVE = 1
    ENFORCE = 2

    def __str__(self) -> str:
        return self.name.capitalize()


_SPELLINGS = {
    "observe": Mode.OBSERVE,
    **dict.fromkeys(("enforce", "true", "yes", "on", "1", "enabled"), Mode.ENFORCE),
    **dict.fromkeys(("disabled", "false", "no", "off", "0"), Mode.DISABLED),
}


def parse_mode(text: str) -> Mode | None:
    return _SPELLINGS.get("".join(text.split()).lower())
