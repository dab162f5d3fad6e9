"""Gives a random model something to say. It works on the CPU backend, which samples on the host."""

from lorakit.backends.sampling import on_host

_SAMPLE_REQUEST = on_host.sample_request


def script_answers(monkeypatch, tokens):
    """Every answer wants to be `tokens`, and then to repeat the last. A grammar can still overrule that."""

    def scripted(request, logits):
        logits = logits.copy()
        for position, row in zip(request.positions, logits, strict=True):
            row[tokens[min(position - request.prompt_length, len(tokens) - 1)]] += 1000
        return _SAMPLE_REQUEST(request, logits)

    monkeypatch.setattr(on_host, "sample_request", scripted)
