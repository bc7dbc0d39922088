"""The CPU back end: a file per operation, which chooses a path and makes one native call."""
