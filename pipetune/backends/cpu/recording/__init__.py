"""Records what a function does, once, as steps of kernels. Running it again then takes one call into machine code."""
