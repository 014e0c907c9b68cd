"""`zoo batch`."""

import json
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests import tiny
from tests.distributed.processes import torchrun
from tests.process_memory import run_measured
from tests.server.running import until
from zoo.cli import main
from zoo.cli.commands import SOME_ROWS_FAILED


def write(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def read(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


def numbered(count):
    return [{"id": index, "prompt": f"Question {index}"} for index in range(count)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def arguments(checkpoint, tmp_path, out):
    def make(rows, *flags, family="qwen3"):
        path = tmp_path / "rows.jsonl" if rows is None else write(tmp_path / "rows.jsonl", rows)
        return ["batch", str(checkpoint(family)), str(path), f"--out={out}", "--device=cpu", "--max-tokens=6", *flags]

    return make


@pytest.fixture
def batch(arguments):
    return lambda *given, **options: CliRunner().invoke(main, arguments(*given, **options), catch_exceptions=False)


def test_plain_rows_have_their_own_options_pictures_and_errors(batch, out, tmp_path, vision_model):
    tiny.picture(16, 24).save(tmp_path / "a.png")
    rows = [
        {"id": "007", "prompt": "Hé", "metadata": {"a": 1}},
        {"messages": [tiny.turn({"type": "image", "image": "a.png"}, "Hi")], "max_tokens": 3},
        "",
        {"prompt": "Hi", "images": ["a.png"], "choices": ["yes"], "system": "Be brief."},
        {"prompt": "Hi", "max_new_tokens": 3},
        '{"prompt": ',
        {"prompt": "Hi", "images": ["none.png"]},
        {"prompt": [1, 2, 3], "logprobs": True},
    ]
    result = batch(rows, family="qwen3_vl")
    first, seen, chosen, misnamed, broken, missing, scored = results = read(out)
    assert (result.exit_code, [row["line"] for row in results]) == (SOME_ROWS_FAILED, [1, 2, 4, 5, 6, 7, 8])
    assert (first["id"], first["metadata"], first["error"]) == ("007", {"a": 1}, None)
    assert first["text"] == vision_model.generate("Hé", max_tokens=6).text
    assert seen["tokens"] == vision_model.generate("Hi", images=[tmp_path / "a.png"], max_tokens=3).tokens
    assert chosen["text"] == "yes"
    assert scored["logprobs"] == pytest.approx(
        vision_model.generate([1, 2, 3], logprobs=0, max_tokens=6).logprobs, 1e-3
    )
    for row, word in ((misnamed, "use max_tokens"), (broken, "JSON"), (missing, "none.png")):
        assert word in row["error"]
        assert f"rows.jsonl, line {row['line']}: " in result.stderr


def test_rows_in_openais_format_get_results_in_it(batch, out, text_model):
    bodies = {
        "/v1/chat/completions": {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "n": 2},
        "/v1/responses": {"input": "Hi"},
        "/v1/embeddings": {"input": "Hi"},
        "/v1/completions": {"prompt": "x" * 2000},
        "/v1/moderations": {},
    }
    batch([{"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items()])
    *good, too_long, unknown = results = read(out)
    assert [row["custom_id"] for row in results] == list(bodies)
    chat, response, embedding = (
        kind.model_validate(row["response"]["body"])
        for kind, row in zip((ChatCompletion, Response, CreateEmbeddingResponse), good, strict=True)
    )
    assert chat.choices[1].message.content == response.output_text == text_model.generate("Hi", max_tokens=6).text
    assert embedding.data[0].embedding == pytest.approx(text_model.embed(["Hi"])[0].tolist(), abs=1e-5)
    assert (too_long["error"]["code"], unknown["response"]) == ("context_length_exceeded", None)


def test_the_system_message_and_relative_paths_apply_to_every_protocol(batch, out, tmp_path, vision_model):
    tiny.picture(16, 24).save(path := tmp_path / "a.png")
    bodies = {
        "/v1/responses": {"input": [tiny.turn({"type": "input_image", "image_url": "a.png"})]},
        "/v1/embeddings": {"input": [{"image": "a.png"}]},
    }
    batch([{"url": url, "body": body} for url, body in bodies.items()], "--system=Be brief.", family="qwen3_vl")
    response, embedding = (row["response"]["body"] for row in read(out))
    expected = vision_model.generate([{"role": "system", "content": "Be brief."}, tiny.turn(path)], max_tokens=1)
    assert response["usage"]["input_tokens"] == expected.prompt_tokens
    assert embedding["data"][0]["embedding"] == pytest.approx(
        vision_model.embed([{"image": path}])[0].tolist(), abs=1e-5
    )


def test_a_faulty_row_keeps_its_id_and_its_format(batch, out):
    cut_emoji = r'{"custom_id": "a", "url": "/v1/responses", "body": {"input": "\ud83d"}}'
    batch([cut_emoji, {"id": 3, "prompt": "Hi", "url": "x"}, '{"id": NaN, "prompt": "Hi", "top_p": NaN}'])
    first, second, third = read(out)
    assert (first["custom_id"], second["id"], third["id"], third["error"]) == ("a", 3, None, None)
    assert ("half of a character" in first["error"]["message"], "url" in second["error"]) == (True, True)


def test_a_second_run_retries_only_the_failed_rows_and_takes_new_ones(batch, out):
    rows = [*numbered(2), {"prompt": "Hi", "top_p": 2}]
    batch(rows, "--temperature=1")
    before = read(out)
    result = batch([*rows[:2], {"prompt": "Hi"}, {"prompt": "More"}], "--temperature=1")
    assert (result.exit_code, read(out)[:2]) == (0, before[:2])
    assert [row["error"] for row in read(out)] == [None] * 4
    assert "2 of them from before" in result.stderr


def test_a_file_that_is_cut_anywhere_resumes_to_the_same_results(batch, out):
    batch(numbered(3))
    whole = out.read_bytes()
    first_end = whole.index(b"\n")
    for cut in (whole[:3], whole[:first_end], whole[: first_end + 1], whole[:-9], whole[:-40] + b"\0" * 40):
        out.write_bytes(cut)
        assert (batch(None).exit_code, out.read_bytes()) == (0, whole)


@pytest.mark.parametrize(
    ("rows", "flags", "family"),
    [(numbered(3)[1:], [], "qwen3"), (numbered(3), ["--seed=1"], "qwen3"), (numbered(3), [], "llama"),
     (numbered(3), ["--dtype=bfloat16"], "qwen3")],
)  # fmt: skip
def test_results_of_other_rows_settings_or_weights_are_never_mixed_or_lost(batch, out, rows, flags, family):
    batch(numbered(3))
    before, result = out.read_bytes(), batch(rows, *flags, family=family)
    assert (result.exit_code, out.read_bytes()) == (1, before)
    assert "give --out a new file" in result.stderr


def test_a_file_that_holds_something_else_is_left_alone(batch, out, tmp_path):
    out.write_text("My notes")
    assert "no result of zoo batch" in batch(numbered(1)).stderr
    assert "no result of zoo batch" in batch(numbered(1), f"--out={tmp_path / 'rows.jsonl'}").stderr
    assert (out.read_text(), read(tmp_path / "rows.jsonl")) == ("My notes", numbered(1))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_as_windows_saves_it_gives_the_same_results(batch, out, tmp_path, encoding, newline):
    batch([{"prompt": "Hé\u2028"}, {"prompt": "Two"}])
    expected, path = out.read_bytes(), tmp_path / "rows.jsonl"
    out.unlink()
    path.write_bytes(path.read_text("utf-8").replace("\n", newline).encode(encoding))
    assert (batch(None).exit_code, out.read_bytes()) == (0, expected)


@pytest.mark.parametrize(
    ("rows", "message"), [([], "has no rows"), (["[", '{"prompt": "Hi"}', "]"], "several lines"), (["a,b"], "line 1")]
)
def test_a_file_with_no_readable_row_is_refused_at_once(batch, out, rows, message):
    assert message in batch(rows).stderr
    assert not out.exists()


@pytest.mark.slow
def test_no_row_is_lost_or_repeated_over_kills_and_a_change_to_two_processes(arguments, out, text_model):
    rows = numbered(2500)
    command = ["-m", "zoo", *arguments(rows)]
    for number in (signal.SIGKILL, signal.SIGTERM):
        size = out.stat().st_size if out.exists() else 0
        with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as child:
            until(lambda size=size: out.exists() and out.stat().st_size > size + 20_000, 120)
            child.send_signal(number)
            assert "Traceback" not in child.stderr.read()
        assert out.read_bytes().count(b"\n") < len(rows)
    with torchrun(2, *command) as child:
        assert "of them from before" in child.stderr.read()
    expected = text_model.generate_batch([row["prompt"] for row in rows], max_tokens=6)
    assert [(row["id"], row["tokens"]) for row in read(out)] == list(enumerate(reply.tokens for reply in expected))


@pytest.mark.slow
def test_memory_is_flat_from_1000_to_10000_rows(arguments, out):
    def peak(count):
        out.unlink(missing_ok=True)
        rows = [row | {"metadata": "x" * 4000} for row in numbered(count)]
        flags = ["--max-tokens=1", "--raw", "--prefix-memory=1MB"]
        finished, nbytes = run_measured([sys.executable, "-m", "zoo", *arguments(rows, *flags)])
        assert finished.returncode == 0, finished.stderr
        return nbytes

    peak(40)  # It compiles the kernels.
    assert peak(10_000) < peak(1000) + 10e6
