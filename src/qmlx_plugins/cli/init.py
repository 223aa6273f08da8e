"""`qmlx-plugins init`: write the commented example config."""

from importlib import resources

from qmlx_plugins.cli.common import CommandError, ConfigOption, print_line, report_errors
from qmlx_plugins.support.paths import PRIVATE_FILE_MODE, find_config


def init(config: ConfigOption = None) -> None:
    """Write a commented config file. An existing one is never overwritten."""
    path = find_config(config)
    text = resources.files("qmlx_plugins").joinpath("config/example.toml").read_bytes()
    with report_errors():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            # private, because the user's patterns will quote prompts
            path.touch(PRIVATE_FILE_MODE, exist_ok=False)
        except FileExistsError:
            raise CommandError(f"{path} already exists, and is left as it is") from None
        path.write_bytes(text)
    print_line(f"Wrote {path}")
    if path != find_config():
        print_line("Pass its path with --config when you start the server.")
