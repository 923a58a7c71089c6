"""`/v1/responses`, as a translation to a chat request and back. It keeps no state."""
