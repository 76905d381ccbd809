"""The back end for Graphcore's Poplar SDK 3.4. Checked against its source and a stand-in; not run on an IPU."""
