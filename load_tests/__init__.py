"""Benchmarks against a running server. See docs/performance.md."""
