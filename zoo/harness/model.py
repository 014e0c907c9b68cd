"""The harness's model interface. Text is tokenised, cut and trimmed by the rules of its transformers model."""

import hashlib
import inspect
import json
import logging
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from zoo.errors import InputError, require_count, suggestion
from zoo.harness.scoring import Pair, score
from zoo.hub.locate import Source
from zoo.inputs.template import END_THINK, ChatTemplate
from zoo.loading.load import load
from zoo.model import Model
from zoo.tasks.features import read_batch_tokens

_PROMPTS_PER_CHUNK = 256  # generated between two reports of progress
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1}  # Tasks written for transformers spell these out.
_logger = logging.getLogger("zoo")


@register_model("zoo")
class ZooLM(TemplateLM):
    """`lm_eval.simple_evaluate(ZooLM("Qwen3-0.6B"), tasks=[...])`.

    pretrained: a `zoo.Model`, or what `zoo.load` takes; other keywords go to `zoo.load`.
    max_length: prompts lose tokens on the left to fit this. By default, the model's context.
    batch_tokens: the most tokens in one scoring pass. The harness's `batch_size` and `max_batch_size` have no effect.
    enable_thinking: the chat template's switch. True also drops the thinking from generated text.
    think_end_token: generated text up to the last of these is dropped.
    prefix_token_id: stands for an empty context. By default the tokenizer's BOS, or else its EOS.
    add_bos_token: False leaves out the tokens that the tokenizer puts around a text.
    """

    def __init__(
        self,
        pretrained: Model | Source | None = None,
        *,
        max_length: int | None = None,
        batch_tokens: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        prefix_token_id: int | None = None,
        add_bos_token: bool | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        require_count("max_length", max_length)
        for name, value in {"enable_thinking": enable_thinking, "add_bos_token": add_bos_token}.items():
            if value not in (True, False, None):
                raise InputError(f"{name} must be True or False, not {value!r}")
        if not isinstance(think_end_token, (str, type(None))):
            raise InputError(f'think_end_token must be text such as "{END_THINK}", not {think_end_token!r}')
        self._model = model = _load_model(pretrained, loading)
        context = model.config.context_length
        reader = model._reader
        if (max_length or 0) > context:
            raise InputError(f"max_length is {max_length:,}, and the model's context holds {context:,}; lower it")
        self._max_length = max_length or context
        self._device = model.device
        self._batch_tokens = read_batch_tokens(batch_tokens, model.network, model._runtime.room, 0)
        self._vocabulary, self._template = reader.require_vocabulary(), reader.template
        self._thinking = enable_thinking
        self._think_end = think_end_token or (END_THINK if enable_thinking else None)
        self._add_special = add_bos_token in (True, None)

        if not (eos_ids := (*reader.eos_ids, *model.config.eos_token_ids)):
            raise InputError("the harness needs an end-of-text token; name eos_token in tokenizer_config.json")
        bos_id = self._vocabulary.id_of(self._template.tokens.get("bos_token") if self._template else None)
        prefix_candidates = [prefix_token_id, bos_id, *self._vocabulary.encode("", add_special_tokens=True), eos_ids[0]]
        self._eot = eos_ids[0]
        (self._prefix,) = reader.checked_ids([next(token for token in prefix_candidates if token is not None)])
        self._prefix_text = model.processor.decode([self._prefix])

    @property
    def eot_token_id(self) -> int:
        """The tokenizer's EOS."""
        return self._eot

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty context."""
        return self._prefix

    @property
    def max_length(self) -> int:
        """The most tokens that the model reads for one request."""
        return self._max_length

    @property
    def tokenizer_name(self) -> str:
        """Keys the harness's cache of rendered prompts, so it changes with whatever changes them."""
        rendering = repr((self._template, self._thinking))
        return f"zoo-{hashlib.sha256(rendering.encode()).hexdigest()[:16]}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: Any) -> list[int]:
        """Control tokens in the text are recognised, since the harness passes rendered chats as text."""
        if add_special_tokens is None:
            add_special_tokens = self._add_special and not string.startswith(self._prefix_text)
        return self._vocabulary.encode(string, add_special_tokens=add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The template's source, which the harness records with its results."""
        if isinstance(chat_template, str) and chat_template not in ("", "default"):
            raise InputError(f'zoo uses the default chat template only; leave out the name "{chat_template}"')
        return self._require_template().source if chat_template else None

    def apply_chat_template(self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        """The chat as text. With no generation prompt, its last message is left open for the model to continue."""
        template = self._require_template()
        if add_generation_prompt:
            return template.render(chat_history, None, self._thinking, True)
        *earlier, last = chat_history
        mark = uuid.uuid4().hex  # The space after it shows whether the template trims the message.
        marked = [*earlier, {**last, "content": f"{last['content']}{mark} "}]
        text, separator, rest = template.render(marked, None, self._thinking, False).rpartition(mark)
        if not separator:
            raise InputError("the chat template drops the last message, so it cannot be continued; remove gen_prefix")
        return text if rest.startswith(" ") else text.rstrip()

    def loglikelihood(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """For each context and continuation: its log-probability, and whether greedy decoding would give it."""
        if self._thinking:
            raise InputError("a choice cannot be scored inside an open thinking block; turn thinking off for this task")
        if not all(any(request.args) for request in requests):
            raise InputError("a request has neither a context nor a continuation; check the task's choices")
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        results = [(0.0, False)] * len(requests)
        pairs = [(context or [self._prefix], continuation) for _, context, continuation in requests]
        self._warn_of_cuts(sum(len(context) + len(rest) > self._max_length + 1 for context, rest in pairs))
        for index, value, greedy in self._score(pairs, disable_tqdm, greedy=True):
            results[index] = value, greedy
            self.cache_hook.add_partial("loglikelihood", requests[index][0], results[index])
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        """The log-probability of each whole text, read in windows of `max_length`."""
        request_of_window = []
        pairs: list[Pair] = []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            windows = list(get_rolling_token_windows(ids, self._prefix, self._max_length, 1))
            request_of_window += [index] * len(windows)
            pairs += map(make_disjoint_window, windows)
        totals = [0.0] * len(requests)
        for index, value, _ in self._score(pairs, disable_tqdm, greedy=False):
            totals[request_of_window[index]] += value
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        """For each context and its options, the text that follows, up to the first stop string."""
        by_options: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            by_options.setdefault(json.dumps(request.args[1], sort_keys=True, default=repr), []).append(index)
        texts = [""] * len(requests)
        with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as progress:
            for indices in by_options.values():
                for start in range(0, len(indices), _PROMPTS_PER_CHUNK):
                    chunk = indices[start : start + _PROMPTS_PER_CHUNK]
                    contexts = [requests[index].args[0] for index in chunk]
                    options = requests[chunk[0]].args[1]
                    for index, text in zip(chunk, self._generate(contexts, options), strict=True):
                        texts[index] = text
                        self.cache_hook.add_partial("generate_until", requests[index].args, text)
                    progress.update(len(chunk))
        return texts

    def _generate(self, contexts: Sequence[str], gen_kwargs: Mapping[str, Any]) -> list[str]:
        options = dict(normalize_gen_kwargs(dict(gen_kwargs)))
        max_tokens = options.pop("max_gen_toks")
        stops = [text for text in options.pop("until") if text]
        options.setdefault("temperature", float(options.pop("do_sample")))
        options = {name: value for name, value in options.items() if (name, value) not in _NEUTRAL.items()}
        if (prompt_budget := self._max_length - max_tokens) < 1:
            raise InputError(
                f"max_gen_toks is {max_tokens:,}, which leaves no room for a prompt in a max_length of "
                f"{self._max_length:,}; lower the one or raise the other"
            )
        prompts = [self.tok_encode(context) or [self._prefix] for context in contexts]
        self._warn_of_cuts(sum(len(ids) > prompt_budget for ids in prompts))
        options |= {"max_tokens": max_tokens, "stop": stops}
        replies = self._model.generate_batch([ids[-prompt_budget:] for ids in prompts], **options)
        # Decode the tokens, since a reply's text keeps control tokens and has lost its thinking.
        texts = (self._model.processor.decode(reply.tokens, skip_special_tokens=True) for reply in replies)
        return [postprocess_generated_text(text, stops, self._think_end) for text in texts]

    def _score(self, pairs: Sequence[Pair], quiet: bool, greedy: bool) -> Iterator[tuple[int, float, bool]]:
        results = score(self._model, pairs, self._max_length, self._batch_tokens, greedy)
        return iter(tqdm(results, total=len(pairs), desc="Scoring", disable=quiet))

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            _logger.warning(f"{count:,} prompts lose their beginning to fit a max_length of {self._max_length:,}")

    def _require_template(self) -> ChatTemplate:
        if self._template is None:
            raise InputError("this checkpoint has no chat template; evaluate it without apply_chat_template")
        return self._template


def _load_model(pretrained: Model | Source | None, loading: Mapping[str, Any]) -> Model:
    if pretrained is None:
        raise InputError("name the model, as in pretrained=Qwen3-0.6B")
    # The harness passes this flag on. zoo runs no code of a checkpoint in any case.
    loading = {name: value for name, value in loading.items() if name != "trust_remote_code"}
    known = [name for name in inspect.signature(load).parameters if name != "source"]
    if unknown := loading.keys() - set(known):
        name = unknown.pop()
        hint = "; use adapter" if name == "peft" else suggestion(name, [*known, *inspect.signature(ZooLM).parameters])
        raise InputError(f"neither ZooLM nor zoo.load has an option called {name}{hint}")
    if not isinstance(pretrained, Model):
        return load(pretrained, **loading)
    if loading:
        raise InputError(f"the model is already loaded; give {', '.join(loading)} to zoo.load")
    return pretrained
