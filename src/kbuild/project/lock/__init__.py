"""`kbuild.lock`: the compilers' verdicts, and the inputs that they hold for. Reading it needs no toolkit."""
