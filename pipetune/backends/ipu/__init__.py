"""The back end for Graphcore's Poplar SDK 3.4."""
