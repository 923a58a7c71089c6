"""Dense decoders, and sampling, on the vector kernels. Importing its modules imports Numba."""
