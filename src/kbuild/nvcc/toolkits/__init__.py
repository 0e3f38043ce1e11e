"""Finding, identifying and installing compilers."""
