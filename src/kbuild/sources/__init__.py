"""The one reader of sources, what each may include, and whose text may be quoted."""
