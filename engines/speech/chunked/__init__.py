"""Recognisers that stream: they hear a segment chunk by chunk, as it is spoken, and keep their state in slots."""
