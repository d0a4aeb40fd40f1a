"""What every engine is asked to embed or to rank, how its answers are stored, and how far two engines' agree."""

import base64
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from reports.store.records import Floats

TEXTS = (
    "A kitten is asleep on the sofa.",
    "The small cat sleeps on the couch.",
    "The central bank raised its interest rate.",
    "Borrowing will cost more after the bank's decision on rates.",
)
"""Two pairs, each with one meaning."""
QUERIES = {
    "What is the capital of France?": (
        "Bananas ripen faster in a paper bag.",
        "France is known for its cheese and wine.",
        "Paris is the capital of France.",
        "Madrid is the capital of Spain.",
    ),
    "At what temperature does water boil?": (
        "Water freezes at zero degrees Celsius.",
        "The violin has four strings.",
        "At sea level, water boils at 100 degrees Celsius.",
        "Boil the pasta for nine minutes.",
    ),
    "How many legs does a spider have?": (
        "An insect has six legs.",
        "Many spiders spin webs.",
        "A spider has eight legs.",
        "The train leaves at noon.",
    ),
}
ANSWERING_DOCUMENT = "2"
STORED_DIMENSIONS = 1024
# The least similarity at which two engines agree, at which they only vary, and the latter for a quantized one.
THRESHOLDS = {"embeddings": (0.99, 0.95, 0.8), "rerank": (0.9, 0.8, 0.7)}
REMEDY = "Check its model, its precision, and how it pools the tokens of a text."
NOUNS = {"embeddings": ("embeddings", "cosine"), "rerank": ("rankings", "share of pairs in the same order")}


def as_answer(task: str, vectors: Sequence[Sequence[float]]) -> str:
    """A ranking as the documents' numbers, best first. An embedding as its start, in half precision and Base64."""
    if task == "rerank":  # engines scale their scores differently, so only the order counts
        return " ".join(map(str, sorted(range(len(vectors)), key=lambda index: -vectors[index][0])))
    return base64.b64encode(_unit(np.array(vectors[0][:STORED_DIMENSIONS])).astype("<f2").tobytes()).decode()


def batch_similarity(task: str, ours: Sequence[str], theirs: Sequence[str]) -> float:
    """The least cosine between two embeddings of one text, or the share of pairs of documents in the same order."""
    pairs = list(zip(ours, theirs, strict=True))
    if task == "embeddings":
        return max(min(_cosine(*pair) for pair in pairs), 0.0)
    orders = [[set(combinations(order.split(), 2)) for order in pair] for pair in pairs]
    return fmean(len(one & other) / len(one) for one, other in orders)


def makes_sense(task: str, answers: Sequence[str]) -> bool:
    """Whether texts of one meaning lie closest, or the document that answers each query comes first."""
    if task == "rerank":
        return all(order.split()[0] == ANSWERING_DOCUMENT for order in answers)
    within = min(_cosine(*answers[:2]), _cosine(*answers[2:]))
    return within > max(_cosine(one, other) for one in answers[:2] for other in answers[2:])


def _cosine(*answers: str) -> float:
    one, other = (_unit(np.frombuffer(base64.b64decode(each), "<f2").astype(np.float64)) for each in answers)
    return round(float(one @ other), 6) if len(one) == len(other) else 0.0


def _unit(vector: Floats) -> Floats:
    length = float(np.linalg.norm(vector))
    return vector / length if 0 < length < np.inf else np.zeros(len(vector))
