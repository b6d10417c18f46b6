"""The calls that have been recorded and not yet run, whichever entrance they came through."""
