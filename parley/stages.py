"""Stages for Ray Data's `map_batches`. They need the extra `data`."""

try:
    from parley.deployments.stages import Generate, Transcribe
except ModuleNotFoundError as error:
    if error.name != "pyarrow":
        raise
    raise ImportError("parley.stages needs Ray Data: pip install 'parley-serve[data]'") from None

__all__ = ["Generate", "Transcribe"]
