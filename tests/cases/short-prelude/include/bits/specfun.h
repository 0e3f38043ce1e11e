// Empty on purpose: see `_short_prelude` in conftest.py.
