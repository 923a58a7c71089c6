"""Streaming speech recognition: a shared recogniser, and one small state object per sequence."""
