"""Layouts that need several GPUs cannot start here, so their commands go to the engines' own argument parsers."""

import json
import subprocess

import pytest
from msgspec import structs

from engines import catalog
from engines.deployment import local_site, member_at
from engines.deployment.layout import deployment_of
from engines.launchers.process.locate import locate
from engines.spec import Installation

pytestmark = [pytest.mark.peer, pytest.mark.timeout(600)]

PARSERS = {
    "vllm": """
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
def parse(words):
    args = parser.parse_args(words[words.index("serve") :])
    ServeSubcommand().validate(args)
    transfer = args.kv_transfer_config
    sizes = args.tensor_parallel_size, args.data_parallel_size, args.pipeline_parallel_size
    experts = sizes[0] * sizes[1] if args.enable_expert_parallel else 1
    return *sizes, experts, {"kv_producer": "prefill", "kv_consumer": "decode"}[transfer.kv_role] if transfer else None
""",
    "sglang": """
import argparse
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
def parse(words):
    args = parser.parse_args(words[words.index("--model-path") :])
    role = args.disaggregation_mode
    return args.tp_size, args.dp_size, args.pp_size, args.ep_size, None if role == "null" else role
""",
}
ASK = "import json, sys; print(json.dumps([parse(words) for words in json.load(sys.stdin)]))"
# The settings, and what each member must understand: its tensor, data, pipeline and expert parallelism, and its role.
LAYOUTS = [
    ({"prefill": 1, "decode": 1, "tensor_parallel": 2}, [[2, 1, 1, 1, "prefill"], [2, 1, 1, 1, "decode"]]),
    ({"expert_parallel": 4}, [[4, 1, 1, 4, None]]),
    ({"pipeline_parallel": 2, "tensor_parallel": 4, "expert_parallel": 4}, [[4, 1, 2, 4, None]]),
    ({"data_parallel": 2, "pipeline_parallel": 2}, [[1, 2, 2, 1, None]]),
]


@pytest.mark.parametrize("name", PARSERS)
def test_an_engine_reads_each_layout_as_it_was_meant(engine, name):
    adapter = catalog.adapter_for(on_gpus := engine(name, device="cuda", gpu_ids=tuple(range(8))))
    if not isinstance(found := locate(on_gpus, adapter), Installation):
        pytest.skip(f"{name}: {found.reason}")
    commands = [
        member_at(local_site(member, adapter, found), member, adapter).launch.commands[0]
        for settings, _ in LAYOUTS
        for member in deployment_of(structs.replace(on_gpus, settings=settings), adapter).members
    ]
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", **catalog.NO_TELEMETRY}
    program = (found.python, "-P", "-c", PARSERS[name] + ASK)
    done = subprocess.run(program, input=json.dumps(commands), capture_output=True, text=True, env=offline)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1]) == [member for _, members in LAYOUTS for member in members]
