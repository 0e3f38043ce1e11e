"""Plans, engines and scheduling: entries in, cubins and libraries out."""
