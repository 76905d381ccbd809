"""`pipetune tune`: a search over a few settings, which ends in an ordinary run."""
