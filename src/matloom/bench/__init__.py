"""The benchmark: suites of cases, each checked and then timed in turns with the installed peers."""
