"""Whether something other than the engines could account for one cell's margin over another."""

from reports import findings
from reports.analysis.comparability import ESTIMATED_WORK_TOLERANCE, compared_lengths
from reports.findings import has_finding
from reports.results import CellResult, value_of

EVEN_SHARING = 0.15  # of the cores: a busy machine's load wanders this much from cell to cell


def doubt(winner: CellResult, loser: CellResult, path: str, margin: float) -> str | None:
    """A sentence that names the other cause, if there is one. `margin` is at least 1."""
    if has_finding(loser, findings.GPU_SHARED) and not has_finding(winner, findings.GPU_SHARED):
        return f"{loser.label} shared its GPU, and {winner.label} did not"
    if has_finding(loser, findings.BATCH_LIMITED):
        return f"The harness's default for max_running held {loser.label} back"
    if margin < _slowdown_from_sharing(winner, loser):
        return f"Other processes took more of the CPU from {loser.label} than from {winner.label}"
    estimated = winner.tokens.estimated or loser.tokens.estimated
    if estimated and margin < 1 + ESTIMATED_WORK_TOLERANCE and not path.startswith("ttft"):
        return "The margin is within the error of estimated token counts"
    if winner.tokens.free_length:
        for side, texts in (("output", "replies"), ("input", "prompts")):
            shorter, longer = sorted(length or 1 for length in compared_lengths(winner, loser, side))
            if margin < longer / shorter:
                return f"The margin is within the difference in the lengths of their {texts}"
    if has_finding(winner, findings.SLOW_CONNECT) and path.startswith(("ttft_ms", "e2e_ms")):
        ours, theirs = (value_of(cell, path.replace("_ms", "_from_due_ms")) or 0 for cell in (winner, loser))
        if ours > theirs:
            return f"{winner.label} is behind once its wait for a connection is counted"
    return None


def _slowdown_from_sharing(winner: CellResult, loser: CellResult) -> float:
    """How many times slower the loser may have been made than the winner. 1 if both met a like load."""
    ours, theirs = (
        next((w.share for w in cell.warnings if w.code == findings.CPU_SHARED.code), 0.0) for cell in (winner, loser)
    )
    if ours is None or theirs is None:  # the first release stored no share
        return float("inf") if ours == 0 else 1
    # Squared as a margin of safety: threads that wait for each other lose more than the share that was taken.
    return ((1 - ours) / max(1 - theirs, 0.01)) ** 2 if theirs - ours > EVEN_SHARING else 1
