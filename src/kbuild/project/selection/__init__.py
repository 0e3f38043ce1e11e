"""From a command's arguments to entries. Every command selects here."""
