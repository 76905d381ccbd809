"""The encoder block for a CPU in float32: BLAS for the products, and one compiled loop for each step between them."""
