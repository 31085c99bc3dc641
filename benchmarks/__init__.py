"""`make bench`: sandboxd beside its peers, as ratios of medians from one interleaved run."""
