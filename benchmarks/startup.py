"""The time from starting a process to its first token, beside a script that uses transformers."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click

from benchmarks.common.measure import describe_machine, time_in_turns
from benchmarks.common.options import count_option, folder_argument

# Both programs end in `os._exit`, so that the interpreter's shutdown is not timed.
_TRANSFORMERS_PROGRAM = """
import os, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": "Hi"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
model.generate(**inputs, max_new_tokens=1)
os._exit(0)
"""
_ZOO_PROGRAM = """
import os, sys, zoo.cli
zoo.cli.main(["generate", sys.argv[1], "Hi", "--max-tokens=1"], standalone_mode=False)
os._exit(0)
"""


@click.command()
@folder_argument
@count_option("--rounds", 3)
def main(folder: Path, rounds: int) -> None:
    """Time the first token from the checkpoint in FOLDER, with its files in the page cache."""
    click.echo(describe_machine())

    def run(script: str, **variables: str) -> None:
        subprocess.run(
            [sys.executable, "-c", script, folder], check=True, capture_output=True, env=os.environ | variables
        )

    def run_with_empty_kernel_cache() -> None:
        with tempfile.TemporaryDirectory() as empty:
            run(_ZOO_PROGRAM, NUMBA_CACHE_DIR=empty)

    zoo_seconds, transformers_seconds, uncompiled_seconds = time_in_turns(
        [partial(run, _ZOO_PROGRAM), partial(run, _TRANSFORMERS_PROGRAM), run_with_empty_kernel_cache], rounds
    )
    ratio = zoo_seconds / transformers_seconds
    click.echo(f"zoo: {zoo_seconds:.2f} s; transformers: {transformers_seconds:.2f} s; {ratio:.2f} of its time")
    click.echo(f"zoo with no kernel compiled yet: {uncompiled_seconds:.2f} s")
