"""Starts an engine from an image, through Apptainer or Pyxis. Both leave it on the node's own network."""

import functools
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from engines.launchers.docker.container import in_image, version_in
from engines.launchers.slurm import allocation
from engines.spec import Adapter, Engine, EngineError, Launch, Site

# The node's own Python must not mix with the image's. The scratch folder has the hook that keeps ports on loopback.
_WITHOUT_OUR_PYTHON = ("env", "-u", "PYTHONPATH", "-u", "PYTHONHOME", "-u", "VIRTUAL_ENV")
_WITH_PATH = ("sh", "-c", 'export PYTHONPATH="$1${PYTHONPATH:+:$PYTHONPATH}"; shift; exec "$@"', "sh")


def from_image(adapter: Adapter, image: str) -> Adapter:
    """The same engine, for a launcher of processes: nothing need be installed, and its commands start containers."""
    version = version_in(image, adapter)

    def launch(engine: Engine, site: Site) -> Launch:
        there = replace(site, bin=None, python="python3", version=version)
        inner = adapter.launch(structs.replace(engine, on="docker"), there)
        env = {"HF_HUB_CACHE": hub_cache(), "PYTHONNOUSERSITE": "1", **inner.env}
        env |= {} if engine.device == "cuda" else {"NVIDIA_VISIBLE_DEVICES": "void"}  # CUDA images ask for all
        model = [site.model] if not adapter.generic and Path(site.model).is_absolute() else []
        mounts = [*_with_targets([*model, *inner.reads]), hub_cache(), site.scratch, str(Path.cwd())]
        path = os.pathsep.join(filter(None, (site.scratch, env.pop("PYTHONPATH", None))))
        words = container(image, mounts, [*env], gpus=engine.device == "cuda")
        if engine.gpu_ids:  # a step sees all of the job's GPUs, and a replica must keep to its own
            words += ["env", f"CUDA_VISIBLE_DEVICES={','.join(map(str, engine.gpu_ids))}"]
        commands = tuple((*words, *_WITH_PATH, path, *in_image(command)) for command in inner.commands)
        # Either runtime lets an image's variables win over the node's, unless it is told otherwise.
        forced = {f"APPTAINERENV_{name}": value for name, value in env.items()} if uses_apptainer(image) else {}
        return replace(inner, commands=commands, env=env | forced)

    return replace(adapter, launch=launch, program=None, packages=(), in_tree=False, obstacle=None)


def container(image: str, mounts: Sequence[str] = (), names: Sequence[str] = (), *, gpus: bool = False) -> list[str]:
    """The words that go before a command. `mounts` keep their paths, and `names` are variables to pass in."""
    for path in mounts:
        if re.search(r'[,:"\n]', path):
            raise EngineError(f"{path} cannot be mounted in a container, because of a comma, colon or quote. Move it.")
    folders, source = [*dict.fromkeys(mounts)], _source(image)
    if uses_apptainer(image):
        binds = [word for path in folders for word in ("--bind", path)]
        source = source if "://" in source or is_file(image) else f"docker://{source.replace('#', '/')}"
        return [*_WITHOUT_OUR_PYTHON, "apptainer", "exec", "--no-eval", *(["--nv"] if gpus else []), *binds, source]
    if not is_file(image):  # Pyxis sets a registry apart with #
        source = re.sub(r"^([^/#]*[.:][^/#]*)/", r"\1#", source.removeprefix("docker://"))
    options = [f"--container-image={source}", "--no-container-entrypoint", "--container-writable"]
    if mounts:
        options += [f"--container-mounts={','.join(f'{path}:{path}' for path in folders)}"]
        options += [f"--container-workdir={Path.cwd()}", f"--container-env={','.join(names)}"]
    return [*_WITHOUT_OUR_PYTHON, *allocation.step(*allocation.on_nodes([allocation.this_node()]), *options)]


def hub_cache() -> str:
    from huggingface_hub import constants

    return str(Path(constants.HF_HUB_CACHE).absolute())


def is_file(image: str) -> bool:
    return "://" not in image and (image.startswith(("/", ".", "~")) or image.endswith((".sif", ".sqsh")))


def uses_apptainer(image: str) -> bool:
    """A registry's image or a .sqsh file goes to Pyxis where the cluster has it. All else needs Apptainer."""
    either = image.endswith(".sqsh") or not (is_file(image) or "://" in image.removeprefix("docker://"))
    return not either or has_pyxis() is False


@functools.cache
def has_pyxis() -> bool | None:
    """None away from a cluster."""
    try:
        return b"--container-image" in subprocess.run(["srun", "--help"], capture_output=True).stdout
    except OSError:
        return None


def _source(image: str) -> str:
    if image.startswith("-"):
        raise EngineError(f"The image {image!r} would be read as a flag. Write it as ./{image}.")
    return str(Path(image).expanduser().absolute()) if is_file(image) else image


def _with_targets(paths: Sequence[str]) -> list[str]:
    """A link would dangle in the container, so the folders that links lead to go along."""
    links = (entry for path in paths for entry in Path(path).glob("*") if entry.is_symlink() and entry.exists())
    return [*paths, *(str(link.resolve().parent) for link in links)]
