"""Names an engine whose tool calls or JSON replies are valid far less often than another's, on the same requests."""

from collections.abc import Iterable

from reports import findings
from reports.analysis.comparability import comparison_key, is_verified
from reports.grouping import group_by
from reports.results import VALIDITIES, CellResult, Validity

LEAST_GAP = 0.1  # between two shares
SIGNIFICANCE = 0.01


def flag_invalid_replies(cells: Iterable[CellResult]) -> None:
    """Replaces whatever the cells' warnings said of it."""
    checked = [cell for cell in cells if cell.tokens.free_length]
    for cell in checked:
        cell.warnings = [each for each in cell.warnings if each.code != findings.FEWER_VALID_REPLIES.code]
    for group in group_by(filter(is_verified, checked), comparison_key).values():
        for cell in group:
            messages = (shortfall(cell, other, other.label) for other in group if other is not cell)
            if message := next(filter(None, messages), None):
                cell.warnings.insert(0, findings.FEWER_VALID_REPLIES.finding(message))


def shortfall(cell: CellResult, other: CellResult, others_name: str = "the base") -> str | None:
    """Says how the cell has far fewer valid replies than the other, if it has."""
    for name, subject in VALIDITIES.items():
        ours, theirs = (getattr(each.metrics, name) or Validity(n=0, valid=0) for each in (cell, other))
        # An engine without the right parser gives its calls as plain text, and so has none that is invalid.
        for replies in ((ours.n, theirs.n), (cell.requests.succeeded, other.requests.succeeded)):
            if _is_lower(ours.valid, replies[0], theirs.valid, replies[1]):
                return (
                    f"{cell.label} gave a valid {subject} in {ours.valid:,} of {replies[0]:,} replies, and "
                    f"{others_name} in {theirs.valid:,} of {replies[1]:,}."
                )
    return None


def _is_lower(valid: int, replies: int, other_valid: int, other_replies: int) -> bool:
    """By Fisher's exact test, one-sided."""
    if not (replies and other_replies) or other_valid / other_replies - valid / replies < LEAST_GAP:
        return False
    from scipy.stats import hypergeom

    return bool(hypergeom.cdf(valid, replies + other_replies, valid + other_valid, replies) < SIGNIFICANCE)
