"""A loopback stand-in for the RPCs behind Modal's GPU Sandboxes, to which the unpatched client talks.

Each Sandbox is a real container without a GPU. A Function can be defined and spawned, but nothing runs it.
The replies are our reading of what the service does: they show that we use the client correctly, and nothing about
Modal's scheduler, image builder, GPUs or network.
"""

import asyncio
import io
import os
import pickle
import sys
import sysconfig
import tarfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

from google.protobuf.message_factory import GetMessageClass
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router

import docker
from harness.backends.modal.image import ENVIRONMENT, SITE_PACKAGES, SOURCE

BASE_IMAGE = "test-base:1"
Result = api.GenericResult


def register(table, prefix, value):
    """Store a value under a new id. The client takes "sb-" plus 22 characters for a V1 Sandbox."""
    key = f"{prefix}-{len(table):022d}"
    table[key] = value
    return key


@dataclass
class Image:
    commands: list[str]  # of its Dockerfile, those of its bases first
    docker_id: str


@dataclass
class Sandbox:
    spec: api.Sandbox
    image: Image
    container: docker.models.containers.Container
    killed_as: int | None = None  # a GenericResult status

    def running(self):
        self.container.reload()
        return self.container.attrs["State"]["Running"]

    def kill(self, status=Result.GENERIC_STATUS_TERMINATED):
        if self.running():
            self.killed_as = status
            self.container.kill()


class StandIn:
    """One method per RPC, named after it. Unary methods return a reply's fields; streaming ones yield them."""

    def __init__(self, state):
        self.state = state
        self.url = None
        self.blobs, self.mounts, self.images, self.secrets, self.processes = {}, {}, {}, {}, {}
        self.all_sandboxes = {}
        self.reset()

    def reset(self):
        for sandbox in getattr(self, "sandboxes", []):
            sandbox.container.remove(force=True)
            sandbox.container.client.close()
        self.sandboxes, self.functions, self.queued, self.calls = [], [], [], []
        self.returned = None
        self.named_secrets = {}
        self.refusals = {}  # RPC name -> Status
        self.most_at_once = 0
        # A build installs packages from the index, which is slow. Without one, the tests lend their own.
        self.builds = False

    # Apps

    async def AppCreate(self, request):
        return {"app_id": "ap-1"}

    async def acknowledge(self, request):
        return {}

    AppPublish = AppHeartbeat = AppClientDisconnect = QueueHeartbeat = acknowledge

    async def EnvironmentGetOrCreate(self, request):
        settings = {"image_builder_version": "2025.06"}
        return {"environment_id": "en-1", "metadata": {"name": "main", "settings": settings}}

    # Files, volumes, secrets and images

    async def MountBatchedCheckExistence(self, request):
        return {"missing_sha256_hex_hashes": set(request.sha256_hex_hashes) - set(self.blobs)}

    async def MountPutFile(self, request):
        if request.WhichOneof("data_oneof"):
            self.blobs[request.sha256_hex] = request.data
        return {"exists": request.sha256_hex in self.blobs}

    async def MountGetOrCreate(self, request):
        mount_id = register(self.mounts, "mo", list(request.files))
        return {"mount_id": mount_id, "handle_metadata": {"content_checksum_sha256_hex": "0"}}

    async def VolumeGetOrCreate(self, request):
        volume_id = f"vo-{request.deployment_name}"
        (self.state / volume_id).mkdir(exist_ok=True)
        return {"volume_id": volume_id}

    async def SecretGetOrCreate(self, request):
        name = request.deployment_name
        if name and name not in self.named_secrets:
            raise GRPCError(Status.NOT_FOUND, f"Secret {name!r} not found")
        return {"secret_id": register(self.secrets, "st", self.named_secrets.get(name) or dict(request.env_dict))}

    async def ImageGetOrCreate(self, request):
        """Every registry image is played by the local base image, so that nothing is ever pulled."""
        first, *steps = request.image.dockerfile_commands
        bases = [self.images[base.image_id] for base in request.image.base_images]
        base = bases[0] if bases else Image([first], BASE_IMAGE)
        docker_id = base.docker_id
        if self.builds and steps:
            dockerfile = io.BytesIO("\n".join([f"FROM {docker_id}", *steps]).encode())
            build = connect().images.build
            try:
                image, _ = await asyncio.to_thread(build, fileobj=dockerfile, network_mode="host", forcerm=True)
            except docker.errors.BuildError as error:
                output = "".join(entry.get("stream", "") for entry in error.build_log)
                return {"image_id": "im-x", "result": {"status": Result.GENERIC_STATUS_FAILURE, "exception": output}}
            docker_id = image.id
        image_id = register(self.images, "im", Image(base.commands + steps, docker_id))
        return {"image_id": image_id, "result": {"status": Result.GENERIC_STATUS_SUCCESS}}

    # Functions and queues. A test plays the nodes: it reads `calls`, fills `queued` and sets `returned`.

    async def FunctionPrecreate(self, request):
        return {"function_id": f"fu-{request.function_name}"}

    async def FunctionCreate(self, request):
        self.functions.append(request)
        return {
            "function_id": request.existing_function_id,
            "function": request.function,
            "function_data": {"ranked_functions": [{"function": request.function}]},
            "handle_metadata": {"function_name": request.function.function_name},
        }

    async def FunctionMap(self, request):
        self.calls.append(request.pipelined_inputs[0].input.args)
        return {"function_call_id": "fc-1", "pipelined_inputs": [{"input_id": "in-1"}]}

    async def FunctionGetOutputs(self, request):
        if self.returned is None:
            return {"num_unfinished_inputs": 1}
        result = {"status": Result.GENERIC_STATUS_SUCCESS, "data": pickle.dumps(self.returned)}
        return {"outputs": [{"result": result, "data_format": api.DATA_FORMAT_PICKLE}]}

    async def QueueGetOrCreate(self, request):
        return {"queue_id": "qu-1"}

    async def QueuePut(self, request):
        self.queued += request.values
        return {}

    async def QueueGet(self, request):
        await asyncio.sleep(0.05)
        values, self.queued = self.queued[: request.n_values], self.queued[request.n_values :]
        return {"values": values}

    # Sandboxes

    async def SandboxCreate(self, request):
        spec, image = request.definition, self.images[request.definition.image_id]
        binds = [f"{self.state / mount.volume_id}:{mount.mount_path}" for mount in spec.volume_mounts]
        files = {file.filename: self.blobs[file.sha256_hex] for mount in spec.mount_ids for file in self.mounts[mount]}
        if not self.builds:
            binds.append(f"{sysconfig.get_path('purelib')}:/lent:ro")
            files[f"{ENVIRONMENT}/pyvenv.cfg"] = b"home = /usr/local/bin\n"
            files[f"{SITE_PACKAGES}/lent.pth"] = f"{SOURCE}\n/lent\n".encode()
        container = connect().containers.create(
            image.docker_id,
            list(spec.entrypoint_args),
            environment={name: value for secret in spec.secret_ids for name, value in self.secrets[secret].items()},
            working_dir=spec.workdir or None,
            volumes=binds,
            network_mode="host",
            init=True,
        )
        sandbox = Sandbox(spec, image, container)
        self.sandboxes.append(sandbox)
        links = {} if self.builds else {f"{ENVIRONMENT}/bin/python": "/usr/local/bin/python3"}
        container.put_archive("/", archive(files, links))
        container.start()
        self.most_at_once = max(self.most_at_once, sum(each.running() for each in self.sandboxes))
        asyncio.get_running_loop().call_later(spec.timeout_secs, self.expire, sandbox)
        return {"sandbox_id": register(self.all_sandboxes, "sb", sandbox)}

    def expire(self, sandbox):
        if sandbox in self.sandboxes:
            sandbox.kill(Result.GENERIC_STATUS_TIMEOUT)

    async def SandboxGetTaskId(self, request):
        return {"task_id": request.sandbox_id.replace("sb-", "ta-")}

    async def SandboxTerminate(self, request):
        self.all_sandboxes[request.sandbox_id].kill()
        return {}

    async def SandboxWait(self, request):
        sandbox = self.all_sandboxes[request.sandbox_id]
        deadline = time.monotonic() + request.timeout
        while sandbox.killed_as is None and sandbox.running():
            if time.monotonic() >= deadline:
                return {}
            await asyncio.sleep(0.05)
        code = sandbox.container.attrs["State"]["ExitCode"]
        exited_as = Result.GENERIC_STATUS_FAILURE if code else Result.GENERIC_STATUS_SUCCESS
        return {"result": {"status": sandbox.killed_as or exited_as, "exitcode": code}}

    async def SandboxGetTunnels(self, request):
        """There is no TLS in front: a test turns the address's https into http."""
        ports = [spec.port for spec in self.all_sandboxes[request.sandbox_id].spec.open_ports.ports]
        return {"tunnels": [{"host": "127.0.0.1", "port": port, "container_port": port} for port in ports]}

    # Sandbox.exec, which goes through the "command router"; the same port serves it

    async def TaskGetCommandRouterAccess(self, request):
        return {"url": self.url, "jwt": "none"}

    async def TaskExecStart(self, request):
        container = self.all_sandboxes[request.task_id.replace("ta-", "sb-")].container
        engine = container.client.api
        try:
            exec_id = engine.exec_create(container.id, list(request.command_args), environment=dict(request.env))["Id"]
        except docker.errors.APIError as error:
            raise GRPCError(Status.NOT_FOUND, "the Sandbox has finished") from error
        stdout, stderr = bytearray(), bytearray()

        def run():
            for out, err in engine.exec_start(exec_id, stream=True, demux=True):
                stdout.extend(out or b"")
                stderr.extend(err or b"")
            code = engine.exec_inspect(exec_id)["ExitCode"]
            return 137 if code is None else code

        self.processes[request.exec_id] = ((stdout, stderr), asyncio.create_task(asyncio.to_thread(run)))
        return {}

    async def TaskExecStdioRead(self, request):
        (output, exit_code), offset = self.processes[request.exec_id], request.offset
        while True:
            finished = exit_code.done()  # before reading, so that the last bytes are not lost
            if data := bytes(output[request.file_descriptor][offset : offset + 65536]):
                offset += len(data)
                yield {"data": data}
            elif finished:
                return
            else:
                await asyncio.sleep(0.02)

    async def TaskExecWait(self, request):
        return {"code": await asyncio.shield(self.processes[request.exec_id][1])}

    # grpclib's service interface

    def __mapping__(self):
        return {
            f"/{service.full_name}/{method.name}": self.handler(method)
            for module in (api, router)
            for service in module.DESCRIPTOR.services_by_name.values()
            for method in service.methods
        }

    def handler(self, method):
        request_type, reply_type = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        implementation = getattr(self, method.name, None)

        async def call(stream):
            request = await stream.recv_message()
            if implementation is None:
                print("The Modal stand-in does not serve", method.name, file=sys.stderr)
                raise GRPCError(Status.UNIMPLEMENTED, method.name)
            if method.name in self.refusals:
                raise GRPCError(self.refusals[method.name], f"{method.name} was refused")
            if method.server_streaming:
                async for reply in implementation(request):
                    await stream.send_message(reply_type(**reply))
            else:
                await stream.send_message(reply_type(**await implementation(request)))

        return Handler(call, Cardinality((method.client_streaming, method.server_streaming)), request_type, reply_type)


def connect():
    return docker.DockerClient(os.environ["HARNESS_TEST_DOCKER_HOST"], timeout=600)


def archive(files, links):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path, data in files.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
        for path, target in links.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return buffer.getvalue()


@contextmanager
def serving(state, listener):
    standin = StandIn(state)
    standin.url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def start():
        server = Server([standin])
        await server.start(sock=listener.dup())  # its own, since it closes it later, in its thread
        return server

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield standin
    finally:
        standin.reset()
        loop.call_soon_threadsafe(server.close)
