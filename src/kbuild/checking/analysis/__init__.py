"""Source in, requirements out. Nothing here runs a compiler or prints."""
