"""How a report's loss relates to the eval_loss that its checkpoints' runs logged."""

from collections.abc import Iterable

from lorakit.evaluation.plan import Plan
from lorakit.evaluation.scoring.language import TokenizedRow
from lorakit.evaluation.training_runs import LoggedLoss


def shared_batch_size(runs: set[LoggedLoss]) -> int:
    """0 if the runs have none, or disagree."""
    sizes = {run.batch_size for run in runs if run.batch_size}
    return sizes.pop() if len(sizes) == 1 else 0


def explain_differences(runs: set[LoggedLoss], plan: Plan, rows: Iterable[TokenizedRow]) -> list[str]:
    """A note for each reason why the two cannot be equal."""
    if plan.first.tokenized:  # these rows hold the trainer's own cuts and masks
        return []
    notes = []
    if plan.options.loss_on != "all" and any(_scored_prompts(run, plan) for run in runs):
        notes.append(
            "This loss covers the answers, and the run's own eval_loss covered the prompts too. "
            "For that figure, add --loss-on all (in Python, loss_on='all')."
        )
    limit = min((run.max_length for run in runs if run.max_length), default=None)
    if limit and not plan.options.max_length and any(len(row.tokens) > limit for row in rows):
        notes.append(
            f"This loss covers whole rows, and the run's own eval_loss cut them at {limit} tokens. "
            f"For that figure, add --max-length {limit} (in Python, max_length={limit})."
        )
    return notes


def _scored_prompts(run: LoggedLoss, plan: Plan) -> bool:
    if plan.first.prompt is None or run.assistant_only:
        return False
    if plan.first.is_conversation:
        return run.assistant_only is False
    return run.completion_only is False
