"""What the command says, for the terminal."""

from rich.table import Column, Table

from lorakit.cli.models.records import Record
from lorakit.cli.terminal import console, harmless, say
from lorakit.display.wording import byte_size


def print_families(record: Record) -> None:
    for name, heading in (("families", "On the fast path"), ("with_images", "With images")):
        table = Table(Column("model_type", style="bold", overflow="fold"), heading, box=None)
        for entry in record[name]:
            table.add_row("\n".join(entry["model_types"]), entry["summary"])
        console().print(table, "")
    say("Other causal language models run on transformers' own layers, which is slower.")
    say("To ask about one model: lorakit models MODEL")


def print_model(record: Record) -> None:
    if record["path"] == "refused":
        say(f"{record['model']}: refused", "red")
        say(record["reason"])
        return
    if record["path"] == "slow":
        say(f"{record['model']}: slow", "yellow")
        say(f"It runs on transformers' own layers, because {record['reason']}.")
    else:
        say(f"{record['model']}: fast", "green")
    table = Table(Column(style="bold"), Column(overflow="fold"), box=None, show_header=False)
    for heading, text in (_facts(record) | _memory(record)).items():
        table.add_row(heading, harmless(text))
    console().print(table)


def _facts(record: Record) -> dict[str, str]:
    numbers = filter(None, [record["dtype"], record["quantization"]])
    return {
        "Type": record["model_type"],
        "Backend": f"{record['backend']} ({', '.join(numbers)})",
        "Images": "yes" if record["takes_images"] else f"no: {record['obstacle_to_images']}",
        "Context": f"{record['max_model_len']:,} tokens",
        "Weights": f"about {byte_size(record['weight_bytes'])}, for {record['parameters']:,} parameters",
    }


def _memory(record: Record) -> dict[str, str]:
    cache = record["cache"]
    if cache is None:
        return {"Cache": "its config does not tell the size"}
    rows = {}
    if cache["token_bytes"]:
        rows["KV cache"] = f"{byte_size(cache['token_bytes'])} for each token"
    if cache["window"]:
        rows["Sliding window"] = f"{byte_size(cache['window_token_bytes'])} for each of {cache['window']:,} tokens"
    if cache["state_bytes"]:
        rows["State"] = f"{byte_size(cache['state_bytes'])} for each request"
    for length, size in cache["sequence_bytes"].items():
        total = byte_size(record["weight_bytes"] + size)
        rows[f"A request of {int(length):,} tokens"] = f"{byte_size(size)}, or {total} with the weights"
    return rows
