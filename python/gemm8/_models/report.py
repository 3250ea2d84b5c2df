"""What a conversion did."""

from dataclasses import dataclass

_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class Report:
    """By module name."""

    converted: dict[str, str]  # how
    skipped: dict[str, str]  # why
    fused: list[str]

    def __repr__(self) -> str:
        lines = [
            f"Converted {len(self.converted)} layers, skipped {len(self.skipped)}, fused {len(self.fused)} blocks."
        ]
        for verb, notes in (("converted", self.converted), ("skipped", self.skipped)):
            for note in dict.fromkeys(notes.values()):
                names = [name or "the model" for name in notes if notes[name] == note]
                lines.append(f"  {verb} {some_of(names)}: {note}")
        return "\n".join(lines)


def some_of(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
