"""Renders adapters' chat templates in a sandbox.

Jinja's own keeps a template from files and from Python, but not from `9 ** (9 ** 9)` or a string that doubles.
"""

import json
from typing import Any

from lorakit.lora.sandbox import Sandbox

# A template may add this much to its input, which may itself grow by escapes and indents.
_MOST_ADDED_CHARACTERS, _MOST_GROWTH = 2**20, 4


class TemplateSandbox(Sandbox):
    def render(self, template: str, variables: dict[str, Any]) -> str:
        characters = _MOST_ADDED_CHARACTERS + _MOST_GROWTH * len(json.dumps(variables))
        return str(self.run("lorakit.lora.template_rendering:render", template, variables, characters))
