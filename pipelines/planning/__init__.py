"""`xdeepfm plan`: estimates what a config needs for a log of any size."""
