import json
import logging
import os
import re
import shutil
import subprocess
import sys
import types

import pytest
import torch
from click.testing import CliRunner

import zoo
from tests import clips
from tests.tiny import picture, turn
from zoo.cli import console, main
from zoo.kernels import cases
from zoo.kernels.cpu.instructions import describe_instructions
from zoo.kernels.cpu_cases import cpu_cases
from zoo.kernels.ops.output_gate import op as output_gate_op
from zoo.kernels.ops.route import op as route_op
from zoo.kernels.table import OPS


def run(*arguments, typed=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=typed, catch_exceptions=False)


def printed(result):
    return result.stdout_bytes.decode()


def test_text_goes_to_stdout_and_speed_to_stderr(checkpoint, tmp_path):
    picture(64, 64).save(tmp_path / "a.png")
    flags = [
        "--max-tokens=9",
        "--temperature=0.7",
        "--seed=4",
        "--system=Be brief.",
        "--max-pixels=256",
        "--ignore-eos",
    ]
    result = run("generate", checkpoint("qwen3_vl"), "Hi", "--image", tmp_path / "a.png", *flags)
    chat = [{"role": "system", "content": "Be brief."}, turn(picture(64, 64), "Hi")]
    reply = zoo.load(checkpoint("qwen3_vl"), max_pixels=256).generate(
        chat, max_tokens=9, temperature=0.7, seed=4, ignore_eos=True
    )
    assert (result.exit_code, printed(result)) == (0, reply.text + "\n")
    assert f"{reply.prompt_tokens} prompt tokens" in result.stderr
    assert "9 generated at" in result.stderr


def test_the_checkpoints_stop_strings_apply_without_the_flag(copy_of):
    copy = copy_of("qwen3")
    whole = zoo.load(copy).generate("Hi", max_tokens=9).text
    copy.edit("generation_config.json", stop_strings=[whole[-1]])
    assert printed(run("generate", copy.folder, "Hi", "--max-tokens=9")) == whole.partition(whole[-1])[0] + "\n"


def test_a_video_is_taken_with_its_frame_flags_by_generate_and_chat(checkpoint, tmp_path):
    folder, clip, flags = (
        checkpoint("qwen3_vl"),
        clips.write(tmp_path / "a.mp4"),
        ["--max-tokens=9", "--indices=0,7,-1"],
    )
    reply = zoo.load(folder).generate("Hi", videos=[{"video": clip, "indices": [0, 7, 29]}], max_tokens=9)
    assert printed(run("generate", folder, "Hi", "--video", clip, *flags)) == reply.text + "\n"
    assert printed(run("chat", folder, *flags, typed=f"/video {clip}\nHi\n")) == reply.text + "\n"
    assert "need --video" in run("generate", folder, "Hi", *flags).stderr
    assert "no frame 70" in run("generate", "no such model", "Hi", "--video", clip, "--indices=70").stderr


def test_thinking_goes_to_stderr_and_a_prompt_can_be_piped(checkpoint):
    result = run("generate", checkpoint("qwen3"), "-", "--thinking", "--max-tokens=5", typed="\ufeffHé".encode())
    reply = zoo.load(checkpoint("qwen3")).generate("Hé", thinking=True, max_tokens=5)
    assert reply.reasoning
    assert (result.stdout, reply.reasoning in result.stderr_bytes.decode()) == ("\n", True)


def test_only_an_unnamed_model_falls_back_when_the_hub_refuses(hub, checkpoint):
    hub.repositories = {"Qwen/Qwen3-0.6B": 403, "HuggingFaceTB/SmolLM2-135M-Instruct": checkpoint("llama")}
    named = run("generate", "Qwen3-0.6B", "Hi")
    assert (named.exit_code, named.stdout, hub.downloads) == (1, "", [])
    assert "refused Qwen/Qwen3-0.6B" in named.stderr
    unnamed = run("generate", "Hi", "--max-tokens=4")
    assert unnamed.stderr.splitlines()[0] == "The hub refused Qwen3-0.6B; using SmolLM2-135M."
    assert printed(unnamed) == zoo.load(checkpoint("llama")).generate("Hi", max_tokens=4).text + "\n"


def test_the_default_model_is_used_when_the_hub_serves_it(hub, checkpoint):
    hub.repositories["Qwen/Qwen3-0.6B"] = checkpoint("qwen3")
    assert (
        printed(run("generate", "Hi", "--max-tokens=4"))
        == zoo.load(checkpoint("qwen3")).generate("Hi", max_tokens=4).text + "\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Qwen3-4b", ""], "the prompt is empty"),
        (["Qwen3-4B"], "Give a prompt"),
        (["Qwen3-7B"], "looks like the name of a model (did you mean Qwen3-"),
        (["Qwen/Qwen2-7B-Instruct"], "looks like the name of a model"),
        (["me/my-finetune"], "looks like the name of a model"),
        (["/srv/nope/model"], "looks like the name of a model"),
        (["Qwen3-7B/"], "looks like the name of a model (did you mean Qwen3-"),
        (["./out/final"], "looks like the name of a model"),
        (["What is this?", "Qwen3-4B"], "The model comes before the prompt"),
        (["what", "is", "this"], "put the prompt in quotes"),
        (["Qwn3-VL-4B", "Hi"], "did you mean Qwen3-VL-4B?"),
        (["Hi", "--top-p=2"], "top_p must be"),
        (["Hi", "--dtype=int3"], "dtype must be"),
        (["Hi", "--raw", "--system=x"], "--raw and --token-ids leave out"),
        (["Qwen3-VL-4B", "Hi", "--image=missing.png"], "cannot read missing.png"),
    ],
)
def test_bad_input_is_one_line_and_comes_before_any_download(hub, arguments, message):
    result = run("generate", *arguments)
    assert result.exit_code in (1, 2)
    assert message in result.stderr.splitlines()[-1]
    assert (result.stdout, hub.requests) == ("", [])


@pytest.mark.parametrize("word", ["Hello", "Qwen?", "and/or", "TCP/IP", "1/2", "COVID-19", "2+2="])
def test_one_ordinary_word_is_a_prompt(checkpoint, monkeypatch, word):
    monkeypatch.setattr("zoo.cli.settings.DEFAULT_MODEL", checkpoint("qwen3"))
    expected = zoo.load(checkpoint("qwen3")).generate(word, max_tokens=3).text
    assert printed(run("generate", word, "--max-tokens=3")) == expected + "\n"


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["generate", "--help"], ["serve", "--no-such-flag"]])
def test_help_and_usage_errors_do_not_wait_for_pytorch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "zoo", *arguments]
    imported = set(re.findall(r"\| +(\w+)", subprocess.run(command, capture_output=True, text=True).stderr))
    assert "click" in imported
    assert not imported & {"torch", "numpy", "huggingface_hub"}


def test_chat_sends_no_command_to_the_model(checkpoint, monkeypatch):
    seen, stream = [], zoo.Model.stream

    def spy(model, messages, **options):
        seen.append([message["content"] for message in messages if message["role"] != "assistant"])
        return stream(model, messages, **options)

    monkeypatch.setattr(zoo.Model, "stream", spy)
    lines = ["/system: be brief", "One", "/sytem x", "/?", "/max_tokens 5", "/clear the table", "/system"]
    lines += ["/etc/hosts?", "/CLEAR", "//system x", "/no_think Hi"]
    result = run("chat", checkpoint("qwen3"), "--max-tokens=2", typed="\n".join(lines))
    assert seen == [
        ["be brief", ["One"]],
        [["One"], ["/etc/hosts?"]],
        [["/system x"]],
        [["/system x"], ["/no_think Hi"]],
    ]
    assert "there is no command /sytem (did you mean /system?)" in result.stderr


def test_an_image_for_a_text_model_is_refused_before_its_weights_are_fetched(hub, checkpoint, tmp_path):
    hub.repositories["Qwen/Qwen3-4B"] = checkpoint("qwen3")
    picture(8, 8).save(tmp_path / "a.png")
    assert "reads only text" in run("generate", "Qwen3-4B", "Hi", "--image", tmp_path / "a.png").stderr
    assert hub.downloads == ["config.json"]


def test_chat_keeps_its_history_through_pictures_and_errors(checkpoint, tmp_path):
    picture(8, 16).save(tmp_path / "a b.png")
    lines = [
        "One",
        "",
        "/image missing.png",
        "x" * 2000,
        f'/image "{tmp_path}/a b.png"',
        "Two",
        "/clear",
        "One",
        "/exit",
        "Never",
    ]
    result = run("chat", checkpoint("qwen3_vl"), "--max-tokens=5", typed="\n".join(lines))
    model = zoo.load(checkpoint("qwen3_vl"))
    first = model.generate("One", max_tokens=5)
    second = model.generate([turn("One"), first.message, turn(picture(8, 16), "Two")], max_tokens=5)
    assert printed(result) == f"{first}\n{second}\n{first}\n"
    assert (result.stderr.count("Error: "), result.exit_code) == (2, 1)


def test_list_shows_what_is_here_without_the_network(hub, checkpoint, monkeypatch, tmp_path):
    hub.repositories["Qwen/Qwen3-8B"] = checkpoint("qwen3")
    zoo.load("Qwen3-8B")
    hub.requests.clear()
    monkeypatch.setenv("ZOO_WEIGHTS", str(tmp_path / "w"))
    for name in ("qwen3-vl-4b", "mine"):
        shutil.copytree(checkpoint("qwen3"), tmp_path / "w" / name)
    rows = {line.split()[0]: line.split()[1:] for line in run("list").stdout.splitlines()}
    assert rows["Qwen3-8B"] == ["Qwen/Qwen3-8B", "cached"]
    assert rows["Qwen3-4B"] == ["Qwen/Qwen3-4B"]
    assert rows["Qwen3-VL-4B"] == ["Qwen/Qwen3-VL-4B-Instruct", str(tmp_path / "w/qwen3-vl-4b")]
    assert (rows["mine"], hub.requests) == ([str(tmp_path / "w/mine")], [])


def test_check_prints_a_row_for_every_case():
    result = run("check")
    rows = result.stdout.splitlines()[1:]
    assert (result.exit_code, len(rows)) == (0, len([*cases.cases(), *cases.packed_cases(), *cpu_cases()]) + 1)
    assert f"instructions: {describe_instructions()}" in result.stderr
    assert {row.split()[0] for row in rows if row.endswith(" ok")} == {*OPS, "choose_tokens", "decode"}


def test_check_fails_for_a_wrong_kernel_and_a_crashing_one_and_runs_the_rest(monkeypatch):
    monkeypatch.setattr(output_gate_op, "forward_kernel", lambda op, backend: lambda x, *rest: x + 1)
    monkeypatch.setattr(route_op, "forward_kernel", lambda op, backend: lambda *args: 1 / 0)
    result = run("check", "--device=cpu")
    assert result.exit_code == 1
    failed = {row.split()[0] for row in result.stdout.splitlines() if "FAILED" in row}
    assert failed == {"output_gate", "route", "decode"}  # The decode step has a router.


def test_triton_without_a_gpu_is_an_error_and_no_fallback(checkpoint):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "zoo", "generate", checkpoint("qwen3"), "Hi", "--kernels=triton", "--device=cpu"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: the triton kernels need a GPU")


def test_a_folder_with_no_prompt_is_not_taken_for_the_prompt(hub, checkpoint):
    assert ("Give a prompt" in run("generate", checkpoint("qwen3")).stderr, hub.requests) == (True, [])


def test_running_out_of_memory_is_one_line(checkpoint, monkeypatch):
    monkeypatch.setattr(zoo.Model, "stream", lambda *args, **options: torch.empty(2**60, dtype=torch.uint8))
    assert run("generate", checkpoint("qwen3"), "Hi").stderr.startswith("Error: out of memory")


@pytest.mark.parametrize(
    "options", [{"quantize": "int4"}, {"max_memory": "1TB"}, {"num_layers": 1, "key_prefix": "model"}]
)
def test_loading_options_are_flags(copy_of, checkpoint, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    foreign = copy_of("qwen3").edit(model_type="robot").folder
    result = run("generate", foreign, "Hi", "--max-tokens=6", "--config", checkpoint("qwen3"), *flags)
    assert printed(result) == zoo.load(checkpoint("qwen3"), **options).generate("Hi", max_tokens=6).text + "\n"


def test_info_needs_only_the_config(hub, metadata):
    hub.repositories["Qwen/Qwen3.5-35B-A3B"] = metadata("Qwen3.5-35B-A3B")
    report = printed(run("info", "qwen3.5-35b-a3b"))
    assert hub.downloads == ["config.json"]
    rows = dict(re.split(r"\s{2,}", line.strip(), maxsplit=1) for line in report.splitlines())
    assert rows["Family"] == "Qwen3_5 (qwen3_5_moe)"
    assert rows["Parameters"].endswith("(35.11 B)")
    assert rows["bfloat16 or float16"] == "70.2 GB"
    assert rows["Cache for a token"].startswith(f"{10 * 2 * 2 * 256 * 2:,} bytes")


def test_compiling_is_shown_and_is_not_counted_as_the_models_time(checkpoint, monkeypatch):
    now, stream = [0.0], zoo.Model.stream
    monkeypatch.setattr(console, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def slowly(model, *args, **options):
        for index, piece in enumerate(list(stream(model, *args, **options))):
            now[0] += 0.5
            if index in (0, 3):
                now[0] += 20
                logging.getLogger("zoo").info(f"compiling kernel {index}")
                logging.getLogger("zoo").debug("done", extra={"compile_seconds": 20})
            yield piece

    zoo.load(checkpoint("qwen3")).generate("Hi", max_tokens=6, ignore_eos=True)  # Nothing is left to compile.
    monkeypatch.setattr(zoo.Model, "stream", slowly)
    progress, speed = run("generate", checkpoint("qwen3"), "Hi", "--max-tokens=6", "--ignore-eos").stderr.splitlines()
    assert progress == "compiling kernel 0"
    assert re.search(r"tokens in 0.5 s; 6 generated at 2.0 tokens/s;.* 40.0 s of compiling", speed)


def test_sampling_flags_and_token_ids_give_the_librarys_reply(checkpoint, text_model):
    flags = ["--frequency-penalty=1", "--logit-bias=70=2", "--min-tokens=3", "--stop-token-ids=70,71", "--max-tokens=9"]
    scores = ["--prompt-logprobs=1", "--echo", "--json", "--device=cpu"]
    result = CliRunner().invoke(
        main, ["generate", str(checkpoint("qwen3")), "[1, 2, 3]", "--token-ids", *flags, *scores]
    )
    options = {
        "frequency_penalty": 1,
        "logit_bias": {70: 2},
        "min_tokens": 3,
        "stop_token_ids": [70, 71],
        "max_tokens": 9,
    }
    printed, expected = (
        json.loads(result.stdout),
        text_model.generate([1, 2, 3], prompt_logprobs=1, echo=True, **options),
    )
    assert (printed["text"], printed["tokens"], printed["prompt_token_ids"]) == (
        expected.text,
        expected.tokens,
        [1, 2, 3],
    )
    assert printed["prompt_logprobs"][1:] == pytest.approx(expected.prompt_logprobs[1:], abs=1e-4)
