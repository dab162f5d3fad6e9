"""Bounds the log-probabilities of a job, which make nearly all of a large reply."""

from lorakit.base.errors import RequestError
from lorakit.base.settings import DefaultLimit
from lorakit.engine.loop.streams import Call
from lorakit.server import limits
from lorakit.server.service.protocol import Job, Json


def bounded_settings(job: Job) -> Json:
    """Without max_tokens, answers end where the reply is full, just as they end where the context is."""
    if not job.settings.get("logprobs") or job.settings.get("max_tokens") is not None:
        return job.settings
    most_tokens = limits.MOST_LOGPROBS // (job.answers * _for_each_token(job))
    return job.settings | {"max_tokens": DefaultLimit(most_tokens)}


def check_logprobs(job: Job, call: Call) -> None:
    count = count_prompt_logprobs(job, call)
    if count > limits.MOST_LOGPROBS:
        raise _too_many("prompts", count, "shorter prompts")
    if job.settings.get("logprobs"):
        count = sum(sequence.max_tokens for sequence in call.sequences) * _for_each_token(job)
        if count > limits.MOST_LOGPROBS:
            raise _too_many("answers", count, "a lower max_tokens")


def count_prompt_logprobs(job: Job, call: Call) -> int:
    if not job.settings.get("prompt_logprobs"):
        return 0
    return sum(sequence.prompt_length for sequence in call.sequences) * _for_each_token(job)


def _for_each_token(job: Job) -> int:
    """Its own, and those of its alternatives."""
    return 1 + int(job.settings.get("top_logprobs") or 0)


def _too_many(part: str, count: int, cure: str) -> RequestError:
    return RequestError(
        f"The reply could hold {count:,} log-probabilities for its {part}, and the limit is "
        f"{limits.MOST_LOGPROBS:,}. Ask for fewer answers or alternatives at a time, or give {cure}."
    )
