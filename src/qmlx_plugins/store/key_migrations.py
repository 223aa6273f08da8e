"""Maps the model keys of release 0.2, which omit the model's code, to current model ids."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import orjson

from qmlx_plugins.store.directories import replace_file
from qmlx_plugins.store.file_format import ModelId

SUFFIX = ".alias"


class KeyMigrations:
    """Each mapping is a file, LEGACY_KEY.alias, so checkpoint files are never rewritten."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._model_ids: dict[str, ModelId] = {}  # by legacy key

    def __contains__(self, legacy_key: str) -> bool:
        return legacy_key in self._model_ids

    def load_aliases(self, filenames: Iterable[str]) -> None:
        """Read the alias files among `filenames`. A damaged one counts as absent."""
        for filename in filenames:
            if filename.endswith(SUFFIX):
                with suppress(OSError, ValueError, TypeError):
                    fields = orjson.loads((self._directory / filename).read_bytes())
                    self._model_ids[filename.removesuffix(SUFFIX)] = ModelId(*map(str, fields))

    def add_alias(self, model_id: ModelId) -> None:
        """Assign the files under `model_id.legacy_key` to `model_id`."""
        self._model_ids[model_id.legacy_key] = model_id
        with suppress(OSError):  # on a read-only disk, every start repeats the migration
            path = self._directory / f"{model_id.legacy_key}{SUFFIX}"
            replace_file(path, orjson.dumps(model_id.get_stored_fields()))

    def resolve_model_id(self, model_id: ModelId) -> ModelId:
        return self._model_ids.get(model_id.key, model_id)
