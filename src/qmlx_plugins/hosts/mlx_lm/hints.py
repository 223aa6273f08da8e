"""Next steps for the errors that a misconfigured agent gets from mlx-lm."""

from qmlx_plugins.types import Message

_MISSING_APIS = {
    "/v1/messages": ("Anthropic Messages", "claude-code"),
    "/v1/responses": ("Responses", "codex"),
}


def describe_missing_api(path: str) -> str:
    """Return the error message for a POST to `path`, or "" if it is no known API's route."""
    for route, (api, agent) in _MISSING_APIS.items():
        if f"{path.partition('?')[0]}/".startswith(f"{route}/"):
            return (
                f"mlx-lm has no {api} API ({route}). Serve the model with `rapid-mlx serve MODEL`, "
                f"then run `qmlx-plugins connect {agent}`."
            )
    return ""


def get_role_hint(messages: list[Message]) -> str:
    """Return the text to append to a chat template's error, or "" if no role explains it."""
    if all(message.get("role") != "developer" for message in messages):
        return ""
    return (
        " The request has a `developer` message, a role that many chat templates refuse. Send it "
        "as `system`, or start the agent with `qmlx-plugins connect AGENT`."
    )
