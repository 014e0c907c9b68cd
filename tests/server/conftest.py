import pytest
import torch

import zoo
from tests import tiny
from tests.server.running import thread

# It shows the thinking and the calls of earlier turns, so that a test can see what came back from a client.
TEMPLATE = tiny.TEMPLATE.replace(
    "{{- '<|im_end|>",
    "{% if message.reasoning_content %}[thought {{ message.reasoning_content }}]{% endif %}"
    "{% for call in message.tool_calls or [] %}[called {{ call.function.name }} {{ call.function.arguments | tojson }}]"
    "{% endfor %}{{- '<|im_end|>",
)


class Scripted:
    """A served model that says what it is told to, and notes its prompts."""

    def __init__(self, model):
        self.model, self.url, self.prompts, self._script = model, "", [], []
        model.network.lm_head.register_forward_hook(self._spell)
        make_job = model._admission.job

        def noting(engine, prompts, settings, n=1):
            self.prompts.append(model.processor.decode(prompts[0].ids))
            self.settings = settings
            return make_job(engine, prompts, settings, n)

        model._admission.job = noting

    def will_say(self, *replies):
        self._script[:] = self.model.processor.encode("".join(f"{reply}<|im_end|>" for reply in replies))
        self.prompts.clear()

    def _spell(self, module, args, logits):
        if self._script:
            return torch.zeros_like(logits).index_fill(1, torch.tensor([self._script.pop(0)]), 99)
        return logits


@pytest.fixture(scope="module")
def _scripted(checkpoint, tmp_path_factory):
    copy = tiny.Copy(checkpoint("qwen3_vl"), tmp_path_factory.mktemp("scripted") / "model")
    copy.edit("tokenizer_config.json", chat_template=TEMPLATE).edit(section="text_config", max_position_embeddings=4096)
    scripted = Scripted(zoo.load(copy, device="cpu"))
    with thread(scripted.model) as scripted.url:
        yield scripted


@pytest.fixture
def scripted(_scripted):
    _scripted.will_say()
    return _scripted
