"""Compile CUDA C++ with NVRTC for Hopper, and launch it. Both come with torch's CUDA wheels; nvcc is not needed."""

import ctypes
import importlib
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engines.llmeng.model.inputs import Field


class CudaError(Exception):
    pass


def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise CudaError("the package cuda-bindings is not installed") from error


def _call(function: Any, *arguments: Any) -> Any:
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The library behind the bindings is missing.
        raise CudaError(str(error)) from error
    if status != 0:
        raise CudaError(f"{function.__name__} failed with {status!r}")
    return results[0] if results else None


def compile_cubin(source: Path, constants: dict[str, float]) -> bytes:
    """The source is also told the columns of a batch's rows, as FIELD_NAME."""
    constants = constants | {"FIELDS": len(Field)} | {f"FIELD_{field.name}": field.value for field in Field}
    nvrtc = _bindings("nvrtc")
    program = _call(nvrtc.nvrtcCreateProgram, source.read_bytes(), source.name.encode(), 0, [], [])
    try:
        options = [
            "-arch=sm_90a",
            "-std=c++17",
            "--use_fast_math",
            *(f"-D{name}={value}" for name, value in constants.items()),
        ]
        options.append(f"--include-path={source.parent}")
        if nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])[0] != 0:
            log = bytes(_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            raise CudaError(log.rstrip(b"\0").decode())
        cubin = bytes(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def tensor_map(matrix: Tensor, lines: int, fetch: int = 128) -> Any:
    """Lets the copy engine read so many lines of 128 bytes at a time, swizzled for the tensor cores.

    For each line, the L2 cache gets `fetch` bytes from memory: 128 or 256.
    """
    driver = _bindings("driver")
    small, large, kinds = driver.cuuint32_t, driver.cuuint64_t, driver.CUtensorMapDataType
    return _call(
        driver.cuTensorMapEncodeTiled,
        kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16 if matrix.itemsize == 2 else kinds.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        small(2),
        matrix.data_ptr(),
        [large(size) for size in reversed(matrix.shape)],
        [large(matrix.stride(0) * matrix.itemsize)],
        [small(128 // matrix.itemsize), small(lines)],
        [small(1), small(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetch}B"),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


class Kernel:
    """A compiled kernel with one block on each multiprocessor. It takes tensors or None, integers and tensor maps."""

    def __init__(self, cubin: bytes, name: str, threads: int, shared_bytes: int) -> None:
        self._driver = driver = _bindings("driver")
        module = _call(driver.cuModuleLoadData, cubin)
        weakref.finalize(self, driver.cuModuleUnload, module)
        self._function = _call(driver.cuModuleGetFunction, module, name.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(driver.cuFuncSetAttribute, self._function, limit, shared_bytes)
        if not _call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, self._function, threads, shared_bytes):
            raise CudaError(f"a block of {name} does not fit this GPU's multiprocessors")
        self._geometry = (torch.cuda.get_device_properties().multi_processor_count, 1, 1, threads, 1, 1, shared_bytes)

    def launch(self, *arguments: Any) -> None:
        _call(self._driver.cuLaunchKernel, *self._launch_arguments(arguments), 0)

    def launch_together(self, *arguments: Any) -> None:
        """For blocks that wait for each other. The driver starts all of them together, or refuses the launch."""
        _call(self._driver.cuLaunchCooperativeKernel, *self._launch_arguments(arguments))

    def launch_early(self, *arguments: Any) -> None:
        """It may start while the kernel before it runs, and must wait for that one as `kernels.wait_for_input` does."""
        driver, config, early = self._driver, self._driver.CUlaunchConfig(), self._driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        function, *geometry, config.sharedMemBytes, config.hStream, packed = self._launch_arguments(arguments)
        config.gridDimX, config.gridDimY, config.gridDimZ = geometry[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = geometry[3:]
        config.attrs, config.numAttrs = [early], 1
        _call(driver.cuLaunchKernelEx, config, function, packed, 0)

    def _launch_arguments(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        values, types = zip(*map(_typed, arguments), strict=True)
        stream = self._driver.CUstream(torch.cuda.current_stream().cuda_stream)
        return self._function, *self._geometry, stream, (values, types)


def _typed(argument: Any) -> tuple[Any, type | None]:
    if argument is None or isinstance(argument, Tensor):
        return 0 if argument is None else argument.data_ptr(), ctypes.c_void_p
    return argument, ctypes.c_int if isinstance(argument, int) else None


class OptionalKernel:
    """A faster way to do what a Triton kernel does, which is compiled in the background.

    `kernels/NAME.cu` has a kernel of that name, for three warpgroups and all of a multiprocessor's shared memory.
    """

    THREADS, SHARED_BYTES = 384, 227 * 1024

    def __init__(self, name: str, constants: dict[str, float]) -> None:
        self._name = name
        source, pool = Path(__file__).parent / "kernels" / f"{name}.cu", ThreadPoolExecutor(1)
        self._cubin = pool.submit(compile_cubin, source, constants | {"SHARED_BYTES": self.SHARED_BYTES})
        pool.shutdown(wait=False)

    @cached_property
    def built(self) -> Kernel | None:
        try:
            return Kernel(self._cubin.result(), self._name, self.THREADS, self.SHARED_BYTES)
        except CudaError as error:
            print(f"llmeng: using a slower kernel than {self._name}.cu: {error}", file=sys.stderr)
            return None
