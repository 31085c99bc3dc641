"""Sessions' lifecycle, and the one path of every operation: narrow, decide, run, record. Knows no HTTP."""
