"""Every guess about a file. Each is written into a `ReadSpec` with its reason, and a doubt stops the run."""
