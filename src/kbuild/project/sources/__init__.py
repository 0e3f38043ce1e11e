"""The one reader of sources, and what each may include."""
