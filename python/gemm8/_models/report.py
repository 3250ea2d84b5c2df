"""What a conversion did."""

from dataclasses import dataclass

_NAMES_SHOWN = 3
# A narrower layer's product is about as short as the launches round it.
SMALL_WIDTH = 1024


@dataclass(frozen=True, repr=False)
class Report:
    """By module name."""

    converted: dict[str, str]  # how
    skipped: dict[str, str]  # why
    fused: list[str]
    _fusions: dict[str, str]  # what went into the products of each fused block
    _small: bool

    def __repr__(self) -> str:
        lines = [
            f"Converted {len(self.converted)} layers, skipped {len(self.skipped)}, fused {len(self.fused)} blocks."
        ]
        for verb, notes in (("converted", self.converted), ("skipped", self.skipped), ("fused", self._fusions)):
            for note in dict.fromkeys(notes.values()):
                names = [name or "the model" for name in notes if notes[name] == note]
                lines.append(f"  {verb} {some_of(names)}: {note}")
        if self._small:
            lines.append(
                f"Warning: most of these weights are in layers narrower than {SMALL_WIDTH}. They take less memory now, "
                "but may be no faster than in 16 bits. Time the model before and after."
            )
        return "\n".join(lines)


def some_of(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
