"""Plans, engines and scheduling."""
