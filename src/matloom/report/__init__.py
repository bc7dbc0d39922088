"""One self-contained HTML page, made from the benchmark's results and the planner's answers."""
