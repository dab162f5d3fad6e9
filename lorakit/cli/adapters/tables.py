"""Descriptions of adapters, for the terminal."""

from typing import Any

from rich.filesize import decimal
from rich.table import Column, Table

from lorakit.cli.terminal import console, harmless, say

Record = dict[str, Any]

_COMPARED = {"generate": "log-probabilities", "classify": "logits", "embed": "values of embeddings"}


def print_list(rows: list[Record]) -> None:
    fields = ("name", "task", "kind", "base", "ranks", "targets", "bytes")
    table = Table(*(Column(_heading(name), overflow="fold") for name in fields), box=None)
    for row in rows:
        table.add_row(*(_format(name, row.get(name)) for name in fields))
    console().print(table)
    for row in rows:
        remarks = [row["error"]] if "error" in row else row["suspicious"]
        for remark in remarks:
            say(f"{row['name']}: {remark}", "yellow")


def print_description(description: Record) -> None:
    facts = Table(Column(style="bold"), Column(overflow="fold"), box=None, show_header=False)
    names = ["path", "task", "kind", "base", "ranks", "scales", "targets", "parameters", "bytes", "own_files"]
    names += [name for name in ("labels", "problem_type", "pooling", "prompts") if name in description]
    for name in names:
        facts.add_row(_heading(name), _format(name, description[name]))
    norms = _norms_table(description["update_norms"])
    console().print(facts, "\nSize of the update (Frobenius norm of scale * B @ A):", norms)
    for remark in description["suspicious"]:
        say(f"Suspicious: {remark}", "yellow")


def print_verification(report: Record) -> None:
    quantity = _COMPARED[report["task"]]
    say(f"Compared {report['compared']} {quantity} on {report['model']} ({report['backend']} backend, float32).")
    if report["quantization"]:
        say(f"The base is quantised ({report['quantization']}). PEFT ran on its weights as lorakit unpacks them.")
    say(f"Largest difference from PEFT:     {report['largest_difference']:.2e} (tolerance {report['tolerance']:g})")
    say(f"Largest distance from the base:   {report['distance_from_base']:.2e}")
    rounded = report.get("quantized")
    if rounded:
        other = f"the full base, {rounded['full_model']}" if report["quantization"] else "an int8 base"
        sentences = (
            f"On {other}, {quantity} move by {rounded['mean_difference']:.2g} on average and "
            f"{rounded['largest_difference']:.2g} at most. The adapter itself moves them by "
            f"{rounded['mean_distance_from_base']:.2g} on average."
        )
        share = rounded.get("same_likeliest_token")
        if share is not None:
            sentences += f" The likeliest token stays the same at {share:.0%} of the positions."
        say(sentences)
    say(report["verdict"], "green" if report["ok"] else "red")
    for warning in report["warnings"]:
        say(f"Warning: {warning}", "yellow")


def _norms_table(layers: dict[str, dict[str, float]]) -> Table:
    modules = list(dict.fromkeys(module for norms in layers.values() for module in norms))
    columns = (Column(harmless(module.rpartition(".")[2]), justify="right") for module in modules)
    table = Table("layer", *columns, box=None)
    for layer, norms in layers.items():
        cells = (f"{norms[module]:.3f}" if module in norms else "" for module in modules)
        table.add_row(layer, *cells)
    return table


def _heading(name: str) -> str:
    return "size" if name == "bytes" else name.replace("_", " ")


def _format(name: str, value: Any) -> str:
    if isinstance(value, list):
        items = (f"{item:g}" if isinstance(item, float) else str(item) for item in value)
        return harmless(", ".join(items)) or "-"
    if isinstance(value, int):
        return decimal(value) if name == "bytes" else f"{value:,}"
    return harmless(value or "-")
