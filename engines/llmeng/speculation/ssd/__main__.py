"""The draft's process. It ends when the step loop closes its socket."""

import contextlib
import gc
import signal
import socket
import sys

from engines.llmeng.loading.runners import load_separate_draft
from engines.llmeng.messages import Refused, frame, receive
from engines.llmeng.settings import StartError
from engines.llmeng.speculation.ssd.messages import Loaded, Question
from engines.llmeng.speculation.ssd.outcomes import SPARE_BLOCKS, Outcomes


def main(connection: socket.socket) -> None:
    questions = receive(connection, Question)
    if (load := next(questions, None)) is None:
        return
    try:
        runner = load_separate_draft(load.settings, load.target, load.blocks, SPARE_BLOCKS)
    except StartError as error:
        connection.sendall(frame(Refused(f"the draft model: {error}")))
        return
    gc.freeze()
    connection.sendall(frame(Loaded(runner.cache.blocks - SPARE_BLOCKS)))
    outcomes = Outcomes(runner, load.settings)
    for ask in questions:
        answer = outcomes.answer(ask)
        connection.sendall(frame(answer))
        outcomes.prepare(ask, answer)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in the step loop
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])))
