"""Agent frameworks, gateways and an evaluation harness, each with its default settings but for the address."""

import asyncio
import json

import pytest

import zoo
from tests import tiny
from tests.server.running import asking, root_of, thread
from tests.server.weather import ANSWER, TOO_LONG, TOOLS, Forecast, call

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:pydantic")]


def weather(city: str) -> str:
    """Looks the weather up."""
    return f"Cold in {city}"


def test_the_agents_sdk_runs_a_tool_and_returns_a_typed_result(scripted, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", scripted.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # Traces would go to OpenAI.
    import agents

    async def run_whole_and_streamed():
        tools = [agents.function_tool(weather)]
        agent = agents.Agent("Weather", instructions="Be brief.", tools=tools, output_type=Forecast)
        whole, streamed = await agents.Runner.run(agent, "Oslo?"), agents.Runner.run_streamed(agent, "Oslo?")
        assert len([event async for event in streamed.stream_events()]) > 10
        return whole.final_output, streamed.final_output

    scripted.will_say(call(), ANSWER, call("Rome"), ANSWER)
    assert asyncio.run(run_whole_and_streamed()) == (Forecast(degrees=7),) * 2
    assert "tool\nCold in Oslo" in scripted.prompts[1]
    assert "tool\nCold in Rome" in scripted.prompts[3]


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_calls_tools_parses_answers_and_knows_an_overflow(scripted, use_responses_api):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=scripted.url, api_key="none", model="tiny", use_responses_api=use_responses_api)
    scripted.will_say(call(), "Cold.", ANSWER)
    asked = chat.bind_tools([weather], tool_choice="any").invoke("Oslo?")
    history = [("user", "Oslo?"), asked, tool(weather).invoke(asked.tool_calls[0])]
    assert "".join(chunk.text for chunk in chat.stream(history)) == "Cold."
    assert "tool\nCold in Oslo" in scripted.prompts[1]
    assert chat.with_structured_output(Forecast).invoke("Oslo?") == Forecast(degrees=7)
    with pytest.raises(ContextOverflowError):
        chat.invoke(TOO_LONG)


def test_langchain_embeds(scripted):
    from langchain_openai import OpenAIEmbeddings

    # Otherwise it sends the ids of OpenAI's tokenizer in place of the text.
    embeddings = OpenAIEmbeddings(base_url=scripted.url, api_key="none", model="tiny", check_embedding_ctx_length=False)
    assert embeddings.embed_query("Hi") == pytest.approx(scripted.model.embed(["Hi"])[0].tolist(), abs=1e-5)


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "anthropic"])
def test_litellm_calls_tools_streams_and_knows_an_overflow(scripted, monkeypatch, provider):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # It would download its prices.
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    import litellm

    address = root_of(scripted.url) if provider == "anthropic" else scripted.url
    server = {"model": f"{provider}/tiny", "api_base": address, "api_key": "none", "max_tokens": 200}
    scripted.will_say(call(), "Cold.")
    asked = (
        litellm.completion(messages=asking("Oslo?"), tools=TOOLS, tool_choice="required", **server).choices[0].message
    )
    assert json.loads(asked.tool_calls[0].function.arguments) == {"city": "Oslo"}
    history = [*asking("Oslo?"), asked, {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Cold"}]
    chunks = litellm.completion(messages=history, tools=TOOLS, stream=True, **server)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Cold."
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=asking(TOO_LONG), **server)


def test_litellm_embeds_and_reranks(copy_of, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    from tests.retrieval.folders import TEXTS, edit_tokenizer

    model = zoo.load(edit_tokenizer(copy_of("qwen3")), device="cpu")
    vector, order = model.embed(["Hi"])[0].tolist(), model.rerank("Which?", TEXTS).argsort(descending=True).tolist()
    with thread(model) as url:
        server = {"model": "hosted_vllm/tiny", "api_base": url, "api_key": "none"}
        assert litellm.embedding(input=["Hi"], **server).data[0]["embedding"] == pytest.approx(vector, abs=1e-5)
        assert [item["index"] for item in litellm.rerank(query="Which?", documents=TEXTS, **server).results] == order


@pytest.mark.parametrize("tokenizer", ["remote", "huggingface"])
def test_lm_eval_scores_a_likelihood_task_as_transformers_does(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, for seconds.
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [{"question": f"What is {i} and {i}?", "options": [str(2 * i), "many", "é"], "right": 0} for i in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "sums", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)},
        "doc_to_text": "question", "doc_to_choice": "options", "doc_to_target": "right",
    }  # fmt: skip

    def likelihoods(backend, **arguments):
        results = lm_eval.simple_evaluate(
            backend, arguments, [dict(task)], task_manager=TaskManager(include_defaults=False)
        )
        return [score for sample in results["samples"]["sums"] for score, _ in sample["filtered_resps"]]

    # With no rows of the head that are not tokens, since transformers would give those some probability.
    folder = tiny.write("qwen3", tmp_path / "model", vocab_size=tiny.TOKENS)
    expected = likelihoods("hf", pretrained=str(folder), device="cpu")
    with thread(zoo.load(folder, device="cpu")) as url:
        options = {"base_url": f"{url}/completions", "tokenizer_backend": tokenizer, "batch_size": 4}
        actual = likelihoods("local-completions", model=str(folder), **options)
    assert len(actual) == 18
    assert actual == pytest.approx(expected, abs=1e-3)
