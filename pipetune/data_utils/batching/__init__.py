"""From examples to the micro-batches of each update."""
