"""Which columns of a table are texts and labels, and what the labels mean."""
