"""The exception that the adapter converts to an HTTP error response."""

from http import HTTPStatus

from qmlx_plugins.types import Outcome


class RequestError(Exception):
    """`status` and `reason` go to the client, and the request's turn ends with `outcome`."""

    def __init__(self, status: HTTPStatus, reason: str, outcome: Outcome = "error") -> None:
        super().__init__(reason)
        self.status, self.outcome = status, outcome
