"""Child processes, for work that may abort, hang or hold the interpreter lock."""
