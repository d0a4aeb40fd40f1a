"""Notices that every request is failing, so that a load need not run its course."""

from harness.loadgen.ipc.messages import Report

# How many failures in a row, over how many seconds, make an outage.
_FROM_THE_START = (3, 2.0)
_AFTER_A_SUCCESS = (10, 5.0)
_PATIENCE_S = 120.0  # rate limits are mostly by the minute


class OutageWatch:
    """An overloaded server refuses new requests while it works on older ones. That is no outage."""

    def __init__(self) -> None:
        self._open: dict[int, float] = {}  # when each row was sent
        self._enough, self._began = _FROM_THE_START, 0.0
        self._failures, self._since, self._latest_sent, self._error = 0, 0.0, 0.0, ""

    def note(self, report: Report) -> None:
        self._open.update((row, sent) for row, _, sent in report.sent)
        for result in report.results:
            sent = self._open.pop(result.row, result.due)
            if result.error:
                if not self._failures:
                    self._since = self._began = result.ended
                if result.retry_after_s:  # the server has said when it will be back
                    self._since = max(self._since, min(result.ended + result.retry_after_s, self._began + _PATIENCE_S))
                self._failures += 1
                self._latest_sent, self._error = max(self._latest_sent, sent), result.error
            elif result.finished:
                self._failures, self._enough = 0, _AFTER_A_SUCCESS

    def error(self, now: float) -> str | None:
        """The latest error of an outage, if there is one."""
        failures, seconds = self._enough
        if self._failures < failures or now - self._since < seconds:
            return None
        return None if any(sent < self._latest_sent for sent in self._open.values()) else self._error
