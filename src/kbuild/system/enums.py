"""The base of the enums that appear in files and in output."""

import enum


class Word(str, enum.Enum):
    """It prints, formats and serialises as its value. Python 3.10 has no `StrEnum`."""

    def __str__(self) -> str:
        return str(self.value)
