"""Builder programs. Each kernel is `emit(code, target, *spec)`, and defines the function `ENTRY`."""

ENTRY = "kernel"
