import io
import json

import pytest
import requests

from engines.launchers import launcher_for
from engines.server.facts import server_facts
from engines.spec import Engine
from harness.job.served_model import ModelChoiceError, served_model

TWO = [{"id": "a"}, {"id": "b"}]


def chosen(monkeypatch, cards, model="", **settings):
    def reply(*arguments, **keywords):
        response = requests.Response()
        response.status_code, response.raw = 200, io.BytesIO(json.dumps({"data": cards}).encode())
        return response

    monkeypatch.setattr(requests.Session, "request", reply)
    engine = Engine(name="url", label="mine", model=model, url="127.0.0.1:1", settings=settings)
    with launcher_for(engine).start(None) as running:
        return served_model(engine, server_facts(running))


@pytest.mark.parametrize(
    ("cards", "model", "served"),
    [
        (TWO, "b", "b"),
        ([{"id": "lora", "parent": "base", "root": "/lora"}, {"id": "base", "root": "org/m"}], "", "base"),
        ([{"id": "lora", "root": "base"}, {"id": "base", "root": "base"}], "", "base"),
        ([{"id": "lora", "parent": "base"}, {"id": "base"}], "lora", "lora"),
        ([{"id": "a", "root": "org/m"}, {"id": "alias", "root": "org/m"}], "", "a"),
        ([{"id": "a", "root": "org/m"}], "org/m", "a"),
        ([{"id": "a:latest"}, {"id": "b:latest"}], "b", "b:latest"),
        ([], "m", "m"),
        ([{"id": "/models/M-8B"}], "org/M-8B", "/models/M-8B"),
        ([{"id": "alias", "root": "./M-8B/"}], "org/M-8B", "alias"),
        ([{"id": "m-8b-f16.gguf"}], "org/M-8B", "m-8b-f16.gguf"),
    ],
)
def test_the_list_or_the_user_says_which_model(monkeypatch, cards, model, served):
    assert chosen(monkeypatch, cards, model) == served


def test_otherwise_the_user_is_asked(monkeypatch):
    with pytest.raises(ModelChoiceError, match="several models: a, b"):
        chosen(monkeypatch, TWO)
    with pytest.raises(ModelChoiceError, match=r"does not list c, but a.*--set mine\.served_name=a"):
        chosen(monkeypatch, TWO[:1], "c")
    for unlike in ("other/M-8B", "/models/M-8B-AWQ", "M-8B-Q4_K_M.gguf"):
        with pytest.raises(ModelChoiceError, match="does not list"):
            chosen(monkeypatch, [{"id": unlike}], "org/M-8B")
    assert chosen(monkeypatch, TWO, "c", served_name="unlisted") == "unlisted"


def test_a_command_is_asked_once_it_is_up(harness):
    flags, command = "--data in_out_16_2 --requests 2 --model other", harness.sim_command("--model own")
    assert "--set command.served_name=own" in harness.run(flags, "--command", command, status=2)
    assert not harness.trials()
    harness.run(flags, "--command", command, "--set", "command.served_name=own")
    assert harness.cells[0]["model"] == "other"
