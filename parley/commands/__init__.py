"""One module for each subcommand of `parley`. Each imports what it needs only when it runs."""


class CommandError(Exception):
    """Ends the command with one sentence and no traceback."""
