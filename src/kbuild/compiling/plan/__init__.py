"""From an entry and a release to jobs."""
