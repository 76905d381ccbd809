"""One kernel for each operation, for training and prediction alike, written in a small language over LLVM."""
