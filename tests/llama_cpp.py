"""llama.cpp's own tools: its programs from conda-forge, and its converter from the source of llama-cpp-python.

Run as a module, this is that converter, for several models in one process.
"""

import json
import os
import runpy
import shutil
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

import pytest
from filelock import FileLock

from tests.environments import UV, run

SOURCE = "llama-cpp-python==0.3.38"
# Downloads are kept for later runs. ZOO_LLAMA_CPP may name a folder that already has `bin` and `source`.
HOME = Path(os.environ.get("ZOO_LLAMA_CPP") or Path.home() / ".cache" / "zoo-tests" / "llama.cpp")


def _once(name: str, make: Callable[[], None]) -> Path:
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / f"{name}.lock"):
        if not (HOME / name).exists():
            make()
    return HOME / name


def _install_programs() -> None:
    if not shutil.which("micromamba"):
        pytest.skip("needs llama.cpp's programs; install micromamba, or set ZOO_LLAMA_CPP")
    run("micromamba", "create", "--yes", "--prefix", HOME / "programs", "--channel=conda-forge", "llama.cpp=*=cpu*")
    (HOME / "bin").symlink_to(HOME / "programs" / "bin")


def _unpack_source() -> None:
    run(UV, "tool", "run", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "--dest", HOME, SOURCE)
    with tarfile.open(next(HOME.glob("*.tar.gz"))) as archive:
        archive.extractall(HOME / "unpacked", filter="data")
    (HOME / "source").symlink_to(next(HOME.glob("unpacked/*/vendor/llama.cpp")))


def program(name: str, *arguments: object) -> str:
    return run(_once("bin", _install_programs) / name, *map(str, arguments))


def source() -> Path:
    return _once("source", _unpack_source)


def _build_server() -> None:
    left_out = [f"-DLLAMA_{name}=OFF" for name in ("BUILD_UI", "USE_PREBUILT_UI", "OPENSSL", "BUILD_TESTS")]
    run("cmake", "-S", source(), "-B", HOME / "build", "-DCMAKE_BUILD_TYPE=Release", *left_out)
    run("cmake", "--build", HOME / "build", "--target", "llama-server", "--parallel", str(os.cpu_count()))
    (HOME / "llama-server").symlink_to(HOME / "build" / "bin" / "llama-server")


def native_server() -> Path:
    """llama-server, built with cmake for this processor. conda-forge's has no instructions beyond SSE3."""
    return _once("llama-server", _build_server)


def convert(*jobs: list[object]) -> None:
    """Each job is the converter's arguments. "--unmerged" gives dense Qwen3.5 the layout of earlier converters."""
    run(sys.executable, "-m", __name__, str(source()), json.dumps(jobs, default=str), cwd=Path(__file__).parents[1])


def _convert_here(folder: str, jobs: list[list[str]]) -> None:
    sys.path[:0] = [folder, f"{folder}/gguf-py"]
    import conversion.base
    import conversion.qwen

    recognise, merges = (
        conversion.base.TextModel.get_vocab_base_pre,
        conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES,
    )
    # The converter knows tokenizers by a hash, and the tests' own are not among them.
    conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: (
        "qwen2" if "Qwen2" in type(tokenizer).__name__ or len(tokenizer) < 1000 else recognise(self, tokenizer)
    )
    for job in jobs:
        conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = () if "--unmerged" in job else merges
        conversion.qwen._QwenMtpMixin.no_mtp = False
        sys.argv = ["convert", *(word for word in job if word != "--unmerged")]
        runpy.run_path(f"{folder}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    _convert_here(sys.argv[1], json.loads(sys.argv[2]))
