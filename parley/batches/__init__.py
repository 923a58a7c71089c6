"""The files of `parley batch`, in OpenAI's batch format."""
