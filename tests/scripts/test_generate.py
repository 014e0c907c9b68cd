import subprocess
import sys
from pathlib import Path

import zoo
from tests.tiny import picture

SCRIPT = Path(__file__).parents[2] / "scripts/generate.py"


def test_the_example_prints_the_reply(copy_of, tmp_path):
    copy = copy_of("qwen3_vl").edit(section="text_config", max_position_embeddings=40)
    picture(8, 8).save(tmp_path / "a.png")
    expected = zoo.load(copy).generate("Hi", images=[picture(8, 8)]).text
    printed = subprocess.check_output([sys.executable, SCRIPT, copy.folder, "Hi", tmp_path / "a.png"])
    assert printed.decode() == expected + "\n"
