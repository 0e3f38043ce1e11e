"""`verify`: the real compilers' word on each declaration."""
