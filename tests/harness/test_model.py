"""The oracle is the harness's own transformers model."""

import functools
import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model

import zoo
from tests.harness import tasks
from tests.parity.test_trained import served
from tests.tiny import ID, TEMPLATE, saying
from zoo.cli import main
from zoo.harness import ZooLM, scoring


def requests(*arguments):
    return [Instance("any", {}, own, 0) for own in arguments]


def theirs(folder, **options):
    return get_model("hf")(str(folder), device="cpu", dtype="float32", **options)


@pytest.fixture(scope="module")
def both(checkpoint):
    @functools.cache
    def make(family="qwen3", **options):
        return ZooLM(checkpoint(family), device="cpu", **options), theirs(checkpoint(family), **options)

    return make


@pytest.fixture
def local_tasks(tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, for seconds.
    own_only = functools.partialmethod(TaskManager.__init__, include_defaults=False)  # It would index thousands.
    monkeypatch.setattr(TaskManager, "__init__", own_only)
    return tasks.write(tmp_path)


def assert_same_scores(actual, expected):
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]
    assert [value for value, _ in actual] == pytest.approx([value for value, _ in expected], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "max_length"), [("qwen3", None), ("qwen3", 12), pytest.param("qwen3_5_text", 12, marks=pytest.mark.slow)]
)
def test_scores_equal_the_harnesss_own_with_and_without_truncation(both, family, max_length):
    contexts = ["A long context, which is cut", "Short ", "", "<|im_start|>user\n"]
    asked = requests(*((context, end) for end in ("a", " elevenbyte", "é!", "a") for context in contexts))
    ours, oracle = both(family, max_length=max_length)
    assert_same_scores(ours.loglikelihood(asked), oracle.loglikelihood(asked))


def test_a_continuation_is_greedy_only_if_all_its_tokens_are(both, text_model, monkeypatch):
    monkeypatch.setattr(scoring, "head_rows", lambda network: 2)
    monkeypatch.setattr(scoring, "_GROUPS", 3)
    asked = []
    for context in ([5, 6, 7], [9], [1, 2], [3, 3, 3, 3]):
        path = []
        for _ in range(6):
            path.append(int(text_model(torch.tensor([context + path])).logits[0, -1].argmax()))
        astray = [[*path[:place], path[place] ^ 1, *path[place + 1 :]] for place in (0, 2, 5)]
        asked += [(("", ""), context, own) for own in (*astray, path[:1], path[:3], path)]
    results = ZooLM(text_model, batch_tokens=70)._loglikelihood_tokens(asked)
    assert [greedy for _, greedy in results] == [False, False, False, True, True, True] * 4
    assert_same_scores(results, both()[1]._loglikelihood_tokens(asked))


def test_a_context_runs_once_and_a_pass_stays_within_batch_tokens(text_model):
    passes = []
    text_model.layers[0].register_forward_hook(lambda block, args, hidden: passes.append(len(hidden)))
    ZooLM(text_model).loglikelihood(requests(*((start * 50, end) for end in ("ab", "cd", "e") for start in "xy")))
    assert passes == [2 * (50 + 1 + 1)]
    passes.clear()
    ZooLM(text_model, batch_tokens=25).loglikelihood_rolling(requests(*((letter * 10,) for letter in "abcdef")))
    assert passes == [1 + 9 + 9] * 3


@pytest.mark.parametrize("options", [{"max_length": 12}, {"prefix_token_id": 7}])
def test_rolling_windows_equal_the_harnesss_own(both, options):
    asked = requests(("x",), ("Twelve bytes",), ("Thirteen byte",), ("",), ("Several windows, and a shorter last",))
    ours, oracle = both(**options)
    assert ours.loglikelihood_rolling(asked) == pytest.approx(oracle.loglikelihood_rolling(asked), rel=1e-4)


def test_generated_text_equals_the_harnesss_own_with_stops_and_truncation(both):
    ours, oracle = both(max_length=24)
    contexts, plain = ["Hi", "A prompt that is too long to fit beside its reply"], {"until": [], "max_gen_toks": 12}
    whole = oracle.generate_until(requests(*((context, plain) for context in contexts)))
    stops = [next(letter for letter in text[2:] if letter.isascii()) for text in whole]
    settings = [plain, {**plain, "until": ["", *stops]}, {"max_new_tokens": 5, "do_sample": False, "num_beams": 1}]
    asked = requests(*((context, own) for context in contexts for own in settings))
    texts = ours.generate_until(asked)
    assert texts == oracle.generate_until(asked)
    assert len(texts[1]) < len(texts[0])


def test_repeats_of_a_sampled_prompt_differ_and_follow_the_harnesss_seed(text_model):
    def draw():
        torch.manual_seed(3)
        return ZooLM(text_model).generate_until(requests(*[("Hi", {"do_sample": True, "max_gen_toks": 12})] * 3))

    assert len(set(draw())) == 3
    assert draw() == draw()


@pytest.mark.parametrize(("thinking", "expected"), [(None, "<think>a"), (True, "c")])
def test_thinking_is_dropped_only_when_asked_for(text_model, thinking, expected):
    model = ZooLM(saying(text_model, "<think>a.b</think>\nc.d"), enable_thinking=thinking)
    assert model.generate_until(requests(("Hi", {"until": ".", "max_gen_toks": 20}))) == [expected]


@pytest.mark.parametrize(
    "template", [TEMPLATE, TEMPLATE.replace("{{ message.content }}", "{{ message.content|trim }}")]
)
def test_chats_render_as_in_the_harnesss_own(copy_of, template):
    folder = copy_of("qwen3").edit("tokenizer_config.json", chat_template=template, bos_token="<|im_start|>").folder
    options = {"enable_thinking": True, "think_end_token": "</think>"}
    ours, oracle = ZooLM(folder, **options), theirs(folder, **options)
    chat = [{"role": role, "content": f"{role} says "} for role in ("system", "user", "assistant")]
    assert ours.apply_chat_template(chat[:2]) == oracle.apply_chat_template(chat[:2])
    assert ours.apply_chat_template(chat, False) == oracle.apply_chat_template(chat, False)
    assert ours.chat_template(True) == template
    assert ours.prefix_token_id == oracle.prefix_token_id == ID["<|im_start|>"]
    assert ours.tokenizer_name != ZooLM(folder).tokenizer_name


def test_results_reach_the_harnesss_cache_before_a_later_request_fails(text_model, tmp_path):
    cached = CachingLM(ZooLM(text_model), str(tmp_path / "cache.db"))
    with pytest.raises(zoo.InputError, match="no option called num_beams"):
        cached.generate_until(requests(("Hi", {"max_gen_toks": 2}), ("Hi", {"num_beams": 2})))
    assert len(cached.dbdict) == 1
    cached.dbdict.close()


@pytest.mark.parametrize(
    ("options", "method", "arguments", "message"),
    [
        ({"max_length": 0}, None, None, "positive integer"),
        ({"max_length": 5000}, None, None, "context holds 1,024"),
        ({"batch_tokens": 0}, None, None, "batch_tokens must be"),
        ({"enable_thinking": "yes"}, None, None, "True or False"),
        ({"think_end_token": 5}, None, None, "must be text"),
        ({"prefix_token_id": 999}, None, None, "out of range"),
        ({"quantise": "int8"}, None, None, "did you mean quantize"),
        ({"peft": "folder"}, None, None, "use adapter"),
        ({"dtype": "float16"}, None, None, "already loaded"),
        ({"max_length": 4}, "loglikelihood", ("a", "bcdef"), "raise max_length"),
        ({}, "loglikelihood", ("a", ""), "no tokens of its own"),
        ({}, "loglikelihood", ("", ""), "neither a context"),
        ({"enable_thinking": True}, "loglikelihood", ("a", "b"), "turn thinking off"),
        ({"max_length": 9}, "generate_until", ("a", {"max_gen_toks": 9}), "no room for a prompt"),
    ],
)
def test_bad_input_is_explained(text_model, options, method, arguments, message):
    with pytest.raises(zoo.InputError, match=message):
        getattr(ZooLM(text_model, **options), method or "loglikelihood")(requests(arguments) if method else [])


def test_a_missing_model_or_template_is_explained(copy_of, text_model):
    with pytest.raises(zoo.InputError, match="pretrained="):
        get_model("zoo").create_from_arg_string("", {"batch_size": 1})
    with pytest.raises(zoo.InputError, match="default chat template only"):
        ZooLM(text_model).chat_template("tool_use")
    with pytest.raises(zoo.InputError, match="without apply_chat_template"):
        ZooLM(copy_of("qwen3").edit("tokenizer_config.json", chat_template=None)).chat_template(True)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--tasks", "a"], "Name the model first"), (["x", "--model=hf"], "another backend")]
)
def test_the_command_explains_misplaced_arguments(arguments, message):
    result = CliRunner().invoke(main, ["eval", *arguments])
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.slow
def test_zoo_and_its_command_import_no_extra():
    code = "import sys, zoo.cli; print({'lm_eval', 'transformers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def evaluate(model, folder, names, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder)
    return simple_evaluate(model, tasks=names, task_manager=manager, bootstrap_iters=0, **options)


@pytest.mark.slow
def test_the_command_gives_the_results_of_python_and_explains_an_unknown_task(checkpoint, local_tasks, tmp_path):
    folder, out = checkpoint("qwen3"), tmp_path / "out"
    command = ["eval", str(folder), "--max-length", "20", "--quantize", "int8", "--tasks"]
    result = CliRunner().invoke(main, [*command, str(local_tasks / "read.yaml"), "--output_path", str(out)])
    assert result.exit_code == 0, result.output
    assert "bits_per_byte" in result.stdout
    (written,) = out.rglob("results*.json")
    expected = evaluate(ZooLM(folder, max_length=20, quantize="int8"), local_tasks, ["read"])
    assert json.loads(written.read_text())["results"] == expected["results"]
    result = CliRunner().invoke(main, [*command, "no_such_task"], catch_exceptions=False)
    assert result.exit_code == 1
    assert "no_such_task" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_harness_gives_the_same_results_on_trained_weights(local_tasks):
    folder = served("SmolLM2-135M")
    models = ZooLM(folder, device="cpu"), theirs(folder, batch_size=6)
    chat = {"apply_chat_template": True, "fewshot_as_multiturn": True, "num_fewshot": 1}
    for names, options in ((["choose", "answer", "read"], {}), (["choose"], chat)):
        ours, oracle = (evaluate(model, local_tasks, names, **options) for model in models)
        assert ours["results"]["choose"]["acc,none"] > 0.5
        for name in names:
            for key, value in oracle["results"][name].items():
                assert ours["results"][name][key] == (value if isinstance(value, str) else pytest.approx(value, 1e-4))
            assert len(ours["samples"][name]) == len(tasks.QUESTIONS)
            for actual, expected in zip(ours["samples"][name], oracle["samples"][name], strict=True):
                assert actual["arguments"] == expected["arguments"]
                if name == "choose":
                    assert_same_scores(actual["filtered_resps"], expected["filtered_resps"])
                elif name == "answer":
                    assert actual["filtered_resps"] == expected["filtered_resps"]
                else:
                    assert actual["filtered_resps"] == pytest.approx(expected["filtered_resps"], rel=1e-4)
