"""Text through the server: beside llama.cpp, with speculation, and its memory. See docs/performance.md."""
