"""The text and speech engines. They need torch, transformers and numpy; the rest loads where it is used."""
