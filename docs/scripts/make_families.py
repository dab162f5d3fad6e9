"""Write the tables of families in docs/models.md, from the code that lists them."""

import re
from pathlib import Path

from lorakit.models.outline import catalog

PAGE = Path(__file__).parents[1] / "models.md"
TABLES = {"Family": catalog.language_families, "Family with images": catalog.vision_families}


def page():
    """With the rows under each table's heading written anew."""
    text = PAGE.read_text("utf-8")
    for title, entries in TABLES.items():
        heading = f"| `model_type` | {title} |\n|---|---|\n"
        before, after = text.split(heading)
        text = before + heading + "".join(map(_row, entries())) + re.sub(r"\A(\|.*\n)*", "", after)
    return text


def _row(entry):
    model_types = ", ".join(f"`{name}`" for name in entry.model_types)
    return f"| {model_types} | {entry.summary.removesuffix('.')} |\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
