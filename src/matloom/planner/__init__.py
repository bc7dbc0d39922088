"""Will a model fit, how fast will it run, on what, and at what cost."""
