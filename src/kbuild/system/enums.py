"""Defines the base class of the enums that appear in files and in output."""

import enum


class StrEnum(str, enum.Enum):
    """A member prints, formats and serialises as its value. This stands in for `StrEnum`, which Python 3.10 lacks."""

    def __str__(self) -> str:
        return str(self.value)
