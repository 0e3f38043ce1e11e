"""Live text to three answers: this code is emitted, it is not, or reading cannot tell."""
