"""OpenAI's text routes."""
