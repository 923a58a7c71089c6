"""Text generation: continuous batching over a paged cache."""
