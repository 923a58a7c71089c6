"""`parley import-triton`."""

from pathlib import Path

import yaml

from parley.app.api.triton.repository import read_repository
from parley.app.options.validation import did_you_mean, shown
from parley.app.settings import Settings
from parley.commands import CommandError
from parley.commands.serve import packaged_config
from parley.engines.types import SetupError
from parley.terminal import note, write


def import_triton(repository: Path, sources: list[str], output: Path | None) -> None:
    try:
        imported = read_repository(repository)
        names = {each: name for name, model in imported.models.items() for each in (name, *model.get("aliases", ()))}
        given = dict(_source(argument, names) for argument in sources)
        models = {name: {"task": None, "source": None} | model for name, model in imported.models.items()}
        for name, source in given.items():
            models[name]["source"] = source
        limits = {"limits": imported.limits} if imported.limits else {}
        Settings.read({"models": {name: model | {"source": "any"} for name, model in models.items()}} | limits)
    except SetupError as error:
        raise CommandError(str(error)) from None

    config = yaml.safe_load(packaged_config().read_bytes())
    config["applications"][0]["args"] |= {"models": models} | limits
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    if output is None:
        write(text)
    else:
        try:
            with output.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise CommandError(f"{output}: {error.strerror}.") from None

    notes = [f"Left out of {line}." for line in imported.left_out]
    notes += [
        f"{name} needs a `source`. {what} cannot be loaded, so name a model on the hub or a folder, in the file or "
        f"with --source {name}=SOURCE."
        for name, what in imported.unloadable.items()
        if name not in given
    ]
    for line in notes:
        note(line)


def _source(argument: str, names: dict[str, str]) -> tuple[str, str]:
    name, _, source = argument.partition("=")
    if not source:
        raise CommandError(f"--source takes MODEL=SOURCE, not {shown(argument)}.")
    if name not in names:
        raise CommandError(f"--source: the repository has no model {shown(name)}.{did_you_mean(name, names)}")
    return names[name], source
