"""Real environments, made from a wheel that the test builds, so that no registry is needed."""

import zipfile
from dataclasses import replace

import pytest

from engines import catalog
from engines.launchers import launcher_for
from engines.launchers.process import install
from engines.spec import EngineError


@pytest.fixture
def pin(nothing_installed, tmp_path, monkeypatch):
    """Makes `lmdeploy` install the given requirement. The default is a tiny stand-in for it."""
    wheel = tmp_path / "lmdeploy-9.9-py3-none-any.whl"
    files = {
        "METADATA": "Metadata-Version: 2.1\nName: lmdeploy\nVersion: 9.9\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nlmdeploy = sys:exit\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(f"lmdeploy-9.9.dist-info/{name}", text)
    monkeypatch.setattr(install, "_pip_has_own_sources", lambda: False)  # uv is quicker, where there is one

    def use(requirement=wheel):
        adapter = replace(catalog.built_in()["lmdeploy"], requirements=(str(requirement),))
        monkeypatch.setitem(catalog.adapters(), "lmdeploy", adapter)

    return use


@pytest.mark.slow
def test_an_installed_engine_is_found_and_survives_a_failed_upgrade(pin, engine, nothing_installed, tmp_path):
    pin()
    said = []
    assert install.install("lmdeploy", said.append) == nothing_installed / "lmdeploy"
    assert "GB" in said[0] and "GB" in said[-1]
    install.install("lmdeploy", said.append)
    assert "already installed" in said[-1]

    pin(tmp_path / "missing-1.0-py3-none-any.whl")
    with pytest.raises(EngineError, match="nothing was changed"):
        install.install("lmdeploy", said.append)
    assert launcher_for(engine("lmdeploy", device="cuda")).availability().version == "9.9"


def test_a_folder_of_the_users_is_not_replaced(pin, nothing_installed):
    pin()
    (own := nothing_installed / "lmdeploy" / "notes").mkdir(parents=True)
    with pytest.raises(EngineError, match="not made by the harness"):
        install.install("lmdeploy", print)
    assert own.exists()


@pytest.mark.parametrize(("name", "message"), [("../x", "can be installed: vllm"), ("llamacpp", "llama-server")])
def test_what_cannot_be_installed_comes_with_a_remedy(name, message, nothing_installed):
    with pytest.raises(EngineError, match=message):
        install.install(name, print)
    assert not nothing_installed.exists()


def test_uv_may_take_the_pre_releases_that_sglang_depends_on(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "_pip_has_own_sources", lambda: False)
    monkeypatch.setattr(install.shutil, "which", lambda *_, **__: "uv")
    assert "--prerelease=allow" in install._commands(tmp_path, catalog.built_in()["sglang"])[-1]
    assert "--prerelease=allow" not in install._commands(tmp_path, catalog.built_in()["vllm"])[-1]
