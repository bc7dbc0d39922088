"""A rank that `matloom bench scaling` has started."""

import signal
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The first rank ends the others.
    from matloom.bench.ranks.team import follow_parent

    follow_parent(*sys.argv[1:])
