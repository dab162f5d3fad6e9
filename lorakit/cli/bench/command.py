"""The flags of `lorakit bench`, and the course of a run."""

import asyncio
import json
import secrets
from contextlib import aclosing, suppress
from dataclasses import asdict
from typing import Annotated, Any

import typer

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError
from lorakit.base.settings import Sampling
from lorakit.cli.bench.load import Sample, Target, apply_load, warm_up
from lorakit.cli.bench.local import EngineTarget
from lorakit.cli.bench.summary import draw, summarise
from lorakit.cli.bench.workload import Workload, parse_mix
from lorakit.cli.flags import Flags, engine_flags
from lorakit.cli.keys import ApiKey
from lorakit.cli.opening import note_ignored, open_engine
from lorakit.cli.terminal import console, note, progress_bar
from lorakit.display.wording import BASE

_DEFAULT_CONCURRENCY = 16
_INTERRUPTED = 130


@engine_flags
def bench(
    *,
    url: Annotated[str | None, typer.Option(help="Test the OpenAI-compatible server there, and load no model.")] = None,
    api_key: ApiKey = None,
    requests: Annotated[int, typer.Option(min=1, help="How many to send.")] = 64,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help=f"The most at once. Default: {_DEFAULT_CONCURRENCY}, or with --rate all.")
    ] = None,
    rate: Annotated[float | None, typer.Option(help="Send this many a second, at random (Poisson) times.")] = None,
    mix: Annotated[
        list[str] | None,
        typer.Option(
            help=f"NAME[=WEIGHT]: an adapter's share, or `{BASE}`'s. Can be repeated. Default: each --adapter alike."
        ),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="About this many in each prompt are its own.")] = 64,
    shared_prefix: Annotated[int, typer.Option(min=0, help="About this many more start every prompt alike.")] = 0,
    max_tokens: Annotated[int, typer.Option(min=1, help="New tokens in each answer.")] = 64,
    ignore_eos: Annotated[bool, typer.Option(help="Go on past end tokens. Some servers refuse the field.")] = True,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    chat: Annotated[bool, typer.Option("--chat", help="Send chat messages, not plain prompts.")] = False,
    seed: Annotated[int | None, typer.Option(help="Repeat a run's prompts and times. Default: new ones.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    options: Flags,
) -> None:
    """Load-test an engine, or any OpenAI-compatible server."""
    if rate is not None:
        Checker(OptionError).number("--rate", rate, 1e-3, 1e9)
    shares = parse_mix(mix or ())
    settings: dict[str, Any] = {"temperature": temperature}
    if ignore_eos:  # otherwise left out, since some servers refuse the field
        settings["ignore_eos"] = True
    Sampling.parse(settings)
    target = _open_target(url, api_key, chat, settings, options)
    if concurrency is None:
        concurrency = requests if rate else _DEFAULT_CONCURRENCY
    workload = Workload(
        requests=requests,
        concurrency=concurrency,
        rate=rate,
        prompt_tokens=prompt_tokens,
        shared_prefix=shared_prefix,
        max_tokens=max_tokens,
        mix=shares or dict.fromkeys(target.named_adapters or [BASE], 1.0),
        # A server would have the prompts of an earlier run in its cache.
        seed=secrets.randbelow(2**31) if seed is None else seed,
    )
    samples: list[Sample] = []
    with suppress(KeyboardInterrupt):  # what has finished by then is still worth reporting
        asyncio.run(_run(target, workload, samples))
    if samples:
        described = asdict(workload) | {"chat": chat, **settings}
        about = {"url": target.url, "model": target.model, "workload": described}
        _report(samples, about, as_json)
    if len(samples) < requests:
        note(f"Interrupted after {len(samples)} of {requests} requests.", style="yellow")
        raise typer.Exit(_INTERRUPTED)
    if any(sample.error is not None for sample in samples):
        raise typer.Exit(1)


def _open_target(url: str | None, api_key: str | None, chat: bool, settings: dict[str, Any], options: Flags) -> Target:
    if url is None:
        return EngineTarget(open_engine(options), chat, settings)
    from lorakit.cli.bench.remote import ServerTarget  # here, so that --help does not wait for httpx2

    note_ignored(options, used=("model", "adapter"))
    return ServerTarget(url, api_key, options, chat, settings)


async def _run(target: Target, workload: Workload, samples: list[Sample]) -> None:
    async with aclosing(target):
        await warm_up(target, list(workload.mix))
        with progress_bar("Requests", workload.requests) as advance:

            def record(sample: Sample) -> None:
                samples.append(sample)
                advance()

            await apply_load(target, workload.calls(), workload.concurrency, record)


def _report(samples: list[Sample], about: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(about | summarise(samples), indent=2))
    else:
        console().print(draw(summarise(samples)))
