"""Source in, requirements out."""
