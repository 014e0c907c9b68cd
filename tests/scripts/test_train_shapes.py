import random

import pytest
import transformers
from click.testing import CliRunner

import zoo
from scripts import train_shapes
from tests.tiny import load_oracle


@pytest.mark.slow
def test_the_example_learns_shapes_and_transformers_gives_the_same_answers(tmp_path):
    result = CliRunner().invoke(train_shapes.main, [str(tmp_path)], catch_exceptions=False)
    assert float(result.stdout.partition("%")[0]) >= 95
    model, theirs, rng = zoo.load(tmp_path), load_oracle(tmp_path), random.Random(1)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    for _ in range(24):
        question = train_shapes.example(rng)[:1]
        inputs = processor.apply_chat_template(
            question, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert inputs["input_ids"].tolist() == model.processor([question])["input_ids"].tolist()
        answer = theirs.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(answer, skip_special_tokens=True) == model.generate(question, max_tokens=4).text.strip()
