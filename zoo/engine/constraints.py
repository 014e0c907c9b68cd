"""From a request's schema, tools and thinking budget to the constraint that its sampling obeys."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from zoo.errors import InputError
from zoo.inputs.prompts import Prepared
from zoo.inputs.template import END_THINK, THINK
from zoo.inputs.vocabulary import Vocabulary
from zoo.replies.held_calls import HeldFunction, loosened, reply_rules
from zoo.replies.text import opens_thinking
from zoo.sampling.constraint import Constraint, Phase, ThinkingBlock
from zoo.sampling.grammar import Grammars, Matcher, choices_rule, json_rule, regex_rule
from zoo.sampling.settings import SamplingParams
from zoo.sampling.tool_choice import Function


class Constrained(NamedTuple):
    prompt: Prepared  # which may have gained the opening of a thinking block
    constraint: Constraint | None = None
    held_functions: Mapping[str, HeldFunction] | None = None  # if calls are held to the grammar


def constrain(
    prompt: Prepared, settings: SamplingParams, eos_ids: Collection[int],
    require_vocabulary: Callable[[], Vocabulary], require_grammars: Callable[[], Grammars],
) -> Constrained:  # fmt: skip
    choice, functions = settings.tool_choice, list(map(Function.of, prompt.tools))
    has_free_text = not (choice.required or settings.answer_format)
    holds_calls = bool(functions) and (
        not has_free_text or choice.names is not None or any(function.strict for function in functions)
    )
    has_grammar = holds_calls or not has_free_text
    if not has_grammar and settings.thinking_token_budget is None:
        return Constrained(prompt)

    vocabulary = require_vocabulary()
    block = _thinking_block(vocabulary, settings.thinking_token_budget)
    if block and prompt.thinking and not opens_thinking(prompt.ids, vocabulary):
        # Open the thinking block, so that it is known where the answer starts.
        prompt = dataclasses.replace(prompt, ids=prompt.ids + vocabulary.encode(f"{THINK}\n"))
    if opens_thinking(prompt.ids, vocabulary):
        phase = Phase.THINKING
    else:
        phase = Phase.MAY_THINK if has_free_text and not prompt.continued else Phase.ANSWER

    matcher = held = None
    if has_grammar:
        grammars = require_grammars()
        if holds_calls:
            allowed = (function for function in functions if choice.names is None or function.name in choice.names)
            held = {function.name: _held(function, prompt.xml_calls, grammars) for function in allowed}
        matcher = _matcher(grammars, settings, held, after_thinking=phase == Phase.THINKING and not has_free_text)
        if phase != Phase.THINKING:
            matcher.begin_with(vocabulary.encode(prompt.continued.rpartition(END_THINK)[2].lstrip()))
    return Constrained(prompt, Constraint(matcher, block, phase, vocabulary.size, eos_ids), held)


def _thinking_block(vocabulary: Vocabulary, budget: int | None) -> ThinkingBlock | None:
    opening, closing = map(vocabulary.id_of, (THINK, END_THINK))
    if opening is None or closing is None:
        return None
    return ThinkingBlock(opening, [*vocabulary.encode("\n"), closing], budget)


def _held(function: Function, xml: bool, grammars: Grammars) -> HeldFunction:
    """Only a strict tool is refused for a schema that cannot be followed. Another gets a looser one."""
    try:
        held = HeldFunction(function, xml)
        grammars.check(held.rules("start"))
    except (InputError, RecursionError) as error:
        problem = f"the schema of the tool {function.name!r:.60} cannot be followed: {error}"
        if function.strict or function.schema == (looser := loosened(function.schema)):
            raise InputError(problem) from error
        _warn_once(f"{problem}; its arguments are held only to their names and types")
        return _held(dataclasses.replace(function, schema=looser), xml, grammars)
    return held


@functools.lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    logging.getLogger("zoo").warning(message)


def _matcher(
    grammars: Grammars, settings: SamplingParams, held: Mapping[str, HeldFunction] | None, after_thinking: bool
) -> Matcher:
    choice, rules, branches = settings.tool_choice, [], []
    if settings.answer_format and not choice.required:
        branches.append("answer")
        rules.append(_answer_rule(settings))
    if held or not branches:
        free_text = not (choice.required or branches)
        rules += reply_rules(list((held or {}).values()), grammars.tag, single=choice.single, free_text=free_text)
        branches.append("calls")
    gap = r'"\n\n"? ' if after_thinking else ""
    subject = settings.answer_format if "answer" in branches else "tool_choice"
    return grammars.matcher([f"start: {gap}({' | '.join(branches)})", *rules], str(subject))


def _answer_rule(settings: SamplingParams) -> str:
    if settings.regex is not None:
        return regex_rule("answer", settings.regex)
    if settings.choices is not None:
        return choices_rule("answer", settings.choices)
    try:
        return json_rule("answer", settings.json_schema or {})
    except InputError as error:
        raise InputError(f"json_schema cannot be followed: {error}") from error
