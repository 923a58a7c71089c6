"""Text generation and streaming speech recognition on the same accelerators, with Ray Serve."""
