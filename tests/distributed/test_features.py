import json

import pytest
from click.testing import CliRunner

import zoo
from tests.distributed.processes import torchrun
from tests.tiny import assert_equal, picture, turn
from zoo.cli import main

pytestmark = pytest.mark.slow

# Each round is one row, and the second process is killed as it begins its third.
DYING = """
import itertools, os, signal, time
from zoo.cli import main
from zoo.parallel import team

def next_round(outcomes, size_of, rounds=itertools.count()):
    if next(rounds) == 2 and os.environ["RANK"] == "1":
        time.sleep(2)
        os.kill(os.getpid(), signal.SIGKILL)
    return list(itertools.islice(outcomes, 1))

team._next_round = next_round
main()
"""


def test_a_job_that_loses_a_rank_fails_and_resumes_with_another_number(checkpoint, vision_model, tmp_path):
    rows = [{"id": f"row {index}", "text": "x" * index, "images": [f"{index}.png"]} for index in range(1, 12)]
    for index in range(1, 12):
        picture(16, 16, index).save(tmp_path / f"{index}.png")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = tmp_path / "out"
    job = (
        "features",
        checkpoint("qwen3_vl"),
        tmp_path / "rows.jsonl",
        "--out",
        out,
        "--shard-size=1",
        "--batch-tokens=1",
    )

    (script := tmp_path / "dying.py").write_text(DYING)
    first = torchrun(2, script, *job)
    assert "SIGKILL" in (log := first.communicate(timeout=300)[1]), log
    stored = zoo.read_features(out)
    assert (first.returncode, stored.complete, list(stored)) == (1, False, [row["id"] for row in rows[:4]])

    (tmp_path / "9.png").rename(tmp_path / "away.png")
    second = torchrun(3, "-m", "zoo", *job)
    assert "10 rows are in" in (log := second.communicate(timeout=300)[1]), log
    assert "4 of them from before. 1 failed" in log
    assert (second.returncode, [row["id"] for row in zoo.read_features(out).failed]) == (1, ["row 9"])

    (tmp_path / "away.png").rename(tmp_path / "9.png")
    assert CliRunner().invoke(main, list(map(str, job)), catch_exceptions=False).exit_code == 0
    stored = zoo.read_features(out)
    expected = vision_model.features([[turn(picture(16, 16, index), "x" * index)] for index in range(1, 12)])
    assert (list(stored), len(list(out.glob("shard-*")))) == ([row["id"] for row in rows], 11)
    assert_equal(stored.layer("final"), expected["final"])
