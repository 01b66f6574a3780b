"""Whether and how much to think, in the terms that the model's template takes."""

from ..errors import Error
from ..model import Model
from .errors import ApiError
from .protocols.base import Json

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class Thinking:
    def __init__(self, model: Model, defaults: Json) -> None:
        """`defaults` are the server's options for a chat."""

        def render(**variables: object) -> str:
            try:
                return model.render_chat(
                    [{"role": "user", "content": "Hi"}],
                    chat_template=defaults.get("chat_template"),
                    template_args={"enable_thinking": True, **variables},
                )
            except (ValueError, Error):
                return ""

        self._defaults = defaults
        self._efforts = [effort for effort in EFFORTS if render(reasoning_effort=effort)]
        self._always_thinks = render(enable_thinking=False).rstrip().endswith("<think>")

    def options(self, asked: Json, effort: str | None) -> Json:
        """Those that replace the request's and the server's."""
        if effort not in (None, "none", *EFFORTS):
            raise ApiError(f"The reasoning effort must be none, or one of {', '.join(EFFORTS)}.")
        variables: Json = {}
        thinks = None
        for options, level in (self._defaults, None), (asked, effort):
            variables |= {"reasoning_effort": level} if level else {}
            variables |= options.get("template_args", {})
            if variables.get("reasoning_effort") == "none":
                del variables["reasoning_effort"]
                thinks = False
            thinks = variables.pop("enable_thinking", options.get("enable_thinking", thinks))
        if variables.get("reasoning_effort") in EFFORTS:
            wanted = variables.pop("reasoning_effort")
            variables |= {"reasoning_effort": self._nearest(wanted)} if self._efforts else {}
            thinks = True if thinks is None else thinks
        budget = {"reasoning_budget": 0} if thinks is False and self._always_thinks else {}
        return {"enable_thinking": thinks, "template_args": variables, **budget}

    def _nearest(self, effort: str) -> str:
        """Of two as near, the higher: Claude Code's usual effort is high, and Qwen3.8's xhigh."""
        place = EFFORTS.index(effort)
        return min(reversed(self._efforts), key=lambda known: abs(EFFORTS.index(known) - place))
