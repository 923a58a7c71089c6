"""One module for each subcommand of `parley`, with a function of its name. Only the one that runs is imported."""


class CommandError(Exception):
    """Ends the command with one sentence and no traceback."""
