"""Real processes joined over gloo on loopback, which run a test's function together."""

import contextlib
import datetime
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
mesh = None


def _join(store, rank, size):
    global mesh
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    patience = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", store.as_uri(), timeout=patience, rank=rank, world_size=size)
    mesh = dist.init_device_mesh("cpu", (size,))


def _call(function, arguments):
    return function(mesh, *arguments)


class Processes:
    def __init__(self, pools):
        self.pools = pools

    def start(self, function, *arguments):
        return [pool.submit(_call, function, arguments) for pool in self.pools]

    def run(self, function, *arguments):
        """The result of `function(mesh, *arguments)` in each."""
        return [future.result(600) for future in self.start(function, *arguments)]


@contextlib.contextmanager
def processes(size, folder):
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = [ProcessPoolExecutor(1, spawn, _join, (folder / "store", rank, size)) for rank in range(size)]
        yield Processes(list(map(stack.enter_context, pools)))


def torchrun(size, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}", "--local-addr=127.0.0.1"]
    command = [*launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | LOOPBACK, text=True, stdout=-1, stderr=-1)
