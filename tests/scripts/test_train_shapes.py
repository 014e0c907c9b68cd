import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from PIL import Image, ImageDraw

import zoo
from tests.tiny import load_oracle

SCRIPT = Path(__file__).parents[2] / "scripts/train_shapes.py"


def questions():
    for colour, sides, radius in itertools.product(("red", "green", "blue", "yellow"), (3, 4, 32), (8, 10)):
        picture = Image.new("RGB", (24, 24), (30, 30, 30))
        ImageDraw.Draw(picture).regular_polygon((12, 12, radius), sides, fill=colour)
        content = [{"type": "image", "image": picture}, {"type": "text", "text": "what is this"}]
        yield [{"role": "user", "content": content}]


@pytest.mark.slow
def test_the_example_learns_shapes_and_transformers_gives_the_same_answers(tmp_path):
    printed = subprocess.check_output([sys.executable, SCRIPT, tmp_path], text=True)
    assert float(printed.partition("%")[0]) >= 95
    model, theirs = zoo.load(tmp_path), load_oracle(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    for question in questions():
        inputs = processor.apply_chat_template(
            question, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert inputs["input_ids"].tolist() == model.processor([question])["input_ids"].tolist()
        answer = theirs.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(answer, skip_special_tokens=True) == model.generate(question, max_tokens=4).text.strip()
