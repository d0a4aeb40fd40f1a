"""The commits between two ends, as a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class History:
    good: str
    bad: str
    parents: Mapping[str, Sequence[str]]  # of each commit that the bad end has and the good end lacks; parents first

    @cached_property
    def main_line(self) -> list[str]:
        """From the good end to the bad one, by first parents wherever those descend from the good end."""
        descendants = {self.good}
        for commit, parents in self.parents.items():
            if descendants.intersection(parents):
                descendants.add(commit)
        line = [self.bad]
        while line[-1] != self.good:
            line.append(next(parent for parent in self.parents[line[-1]] if parent in descendants))
        return line[::-1]

    def between(self, older: str, newer: str) -> list[str]:
        """The commits that `newer` has and `older` lacks, oldest first."""
        added = self._reachable(newer) - self._reachable(older)
        return [commit for commit in self.parents if commit in added]

    def branches(self, merge: str, before: str) -> list[list[str]]:
        """Each line that `merge` joined to `before`, from the commit where it forked to its tip."""
        added, lines = set(self.between(before, merge)), []
        for tip in self.parents[merge]:
            line = [tip]
            while line[-1] in added and self.parents[line[-1]]:
                line.append(self.parents[line[-1]][0])
            lines += [line[::-1]] if len(line) > 1 else []
        return lines

    def _reachable(self, commit: str) -> set[str]:
        found, waiting = set(), [commit]
        while waiting:
            if (each := waiting.pop()) in self.parents and each not in found:
                found.add(each)
                waiting += self.parents[each]
        return found
