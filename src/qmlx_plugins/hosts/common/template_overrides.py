"""The settings, besides its messages, with which hooks change how a request is rendered."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from qmlx_plugins.types import Request


class TemplateOverrides(NamedTuple):
    """Plain data, so that it can be pickled for other ranks."""

    rendered_tools: list[dict[str, Any]] | None = None
    template_arguments: Mapping[str, Any] = {}
    system_in_place: bool = False

    @classmethod
    def from_request(cls, request: Request) -> "TemplateOverrides":
        return cls(request.rendered_tools, request.template_arguments, request.system_in_place)

    def select_arguments(self, template: object) -> dict[str, Any]:
        """Return the arguments that `template` mentions. A Python template rejects any other."""
        source = str(template or "")
        return {name: value for name, value in self.template_arguments.items() if name in source}
