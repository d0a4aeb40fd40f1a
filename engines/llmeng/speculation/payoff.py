"""Whether guessing pays, by timing steps with it and without. That depends on the device, the batch and the text."""

from collections import defaultdict, deque
from statistics import fmean

WINDOW = 32  # steps that a rate is taken over
TRIAL = {True: 12, False: 4}  # steps in a trial, with guesses and without; luck matters only to the first
FIRST_PAUSE, LONGEST_PAUSE = 64, 1024  # steps between trials of the slower way


class _Race:
    """The two ways, for batches of about one size."""

    def __init__(self) -> None:
        self.guessing = True
        self._steps: dict[bool, deque[tuple[float, float]]] = {way: deque(maxlen=WINDOW) for way in (True, False)}
        self._pause = FIRST_PAUSE
        self._until_trial = TRIAL[True]

    def record(self, guessed: bool, tokens: float, seconds: float) -> None:
        if guessed != self.guessing:  # It was in flight at the switch.
            return
        self._steps[guessed].append((tokens, seconds))
        if len(self._steps[guessed]) < TRIAL[guessed]:
            return
        self._until_trial -= 1
        if self._steps[not guessed] and self._rate(not guessed) > self._rate(guessed):
            self.guessing = not guessed
            self._until_trial = self._pause
        elif self._until_trial <= 0 or not self._steps[not guessed]:
            self.guessing = not guessed
            self._steps[self.guessing].clear()
            self._until_trial = self._pause
            self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def _rate(self, guessed: bool) -> float:
        """Tokens a second for a sequence. The slowest step is left out: it may have met a stall."""
        tokens, seconds = zip(*self._steps[guessed], strict=True)
        return fmean(tokens) / max(fmean(sorted(seconds)[:-1]), 1e-9)


class Payoff:
    def __init__(self) -> None:
        self._races: defaultdict[int, _Race] = defaultdict(_Race)

    def favours_guessing(self, sequences: int) -> bool:
        return self._races[sequences.bit_length()].guessing

    def record(self, sequences: int, guessed: bool, accepted: int, seconds: float) -> None:
        """A step of decodes alone."""
        self._races[sequences.bit_length()].record(guessed, 1 + accepted / sequences, seconds)
