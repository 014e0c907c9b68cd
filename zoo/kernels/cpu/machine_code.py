"""The machine code of a kernel: read from the cache on disk, or compiled and put there, and then loaded."""

import contextlib
import functools
import hashlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import llvmlite.binding as llvm
import numba
from numba import types

from zoo.kernels.cpu import processor
from zoo.kernels.cpu.compiler import compile_kernel
from zoo.user_cache import cache_home

_logger = logging.getLogger("zoo")
_loading = threading.Lock()
_addresses: dict[str, int] = {}
# The kernels, and the files that they take constants from.
_SOURCES = (
    "cpu/*.py",
    "ops/*/cpu*.py",
    "ops/*/reference.py",
    "fusions/*_cpu.py",
    "fusions/sampling.py",
    "packing.py",
    "rounding.py",
    "int8_pages.py",
)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def address_of(function: Callable[..., None], parameters: Sequence[types.Type]) -> int:
    """The address of `function` as a C function with these parameters."""
    body = function.__code__  # The folder's name covers only zoo's own sources.
    variant = hashlib.sha256(repr((list(parameters), body.co_code, body.co_consts, body.co_names)).encode())
    symbol = f"{function.__module__}.{function.__name__}-{variant.hexdigest()[:12]}"
    with _loading:
        if symbol not in _addresses:
            path = _cache_folder() / symbol
            if (code := _read(path)) is None:
                code = _compile(function, parameters, symbol)
                _write(path, code)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[symbol] = _engine().get_function_address(symbol)
        return _addresses[symbol]


def _compile(function: Callable[..., None], parameters: Sequence[types.Type], symbol: str) -> bytes:
    """Logs its progress, and the time it took as `compile_seconds`, which the command leaves out of speeds."""
    _logger.info(f"compiling the CPU kernel {_title(function)}, which later starts will reuse")
    start = time.perf_counter()
    code = compile_kernel(function, parameters, symbol)
    seconds = time.perf_counter() - start
    _logger.debug(f"compiled {symbol} in {seconds:.2f} s", extra={"compile_seconds": seconds})
    return code


def _title(function: Callable[..., None]) -> str:
    """Such as "attention/attend": the op, if the kernel is an op's, and the kernel."""
    op = function.__module__.partition(".ops.")[2].partition(".")[0]
    return "/".join(dict.fromkeys(filter(None, (op, function.__name__.lstrip("_")))))


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.new_machine())


@functools.cache
def _cache_folder() -> Path:
    """Named after all that decides the machine code, so that every installation with the same sources shares it."""
    sources = sorted(path for pattern in _SOURCES for path in Path(__file__).parents[1].glob(pattern))
    setting = (numba.__version__, llvm.llvm_version_info, processor.TRIPLE, processor.NAME, processor.FEATURES)
    digest = hashlib.sha256(repr(setting).encode() + b"".join(path.read_bytes() for path in sources))
    return Path(numba.config.CACHE_DIR or cache_home(), "zoo", f"cpu-{digest.hexdigest()[:16]}")


def _read(path: Path) -> bytes | None:
    """None if the file is absent or damaged. LLVM would end the process on a damaged one."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    """Other processes see the whole file or none. A cache that cannot be written costs only the time to compile."""
    draft = path.with_name(f"{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
    except OSError as error:
        _warn_once(f"cannot keep the CPU kernels in {path.parent} ({error.strerror}), so every start compiles them")
        with contextlib.suppress(OSError):
            draft.unlink()


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning(f"{message}; set XDG_CACHE_HOME to a folder that can be written")
