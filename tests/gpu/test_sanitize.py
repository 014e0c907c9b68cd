import re

import pytest

pytest.importorskip("triton")

from tests.gpu import sanitize
from zoo.kernels.fusions import FUSIONS
from zoo.kernels.table import OPS


@pytest.mark.slow
def test_a_sample_of_every_kernel_is_right_in_bf16_and_planted_faults_are_caught(capfd):
    status = sanitize.main("--sample")
    output = capfd.readouterr()
    assert status == 0, output.out + output.err
    assert re.findall(r"^a planted (\w+): caught$", output.out, re.MULTILINE) == ["race", "overrun"]
    assert set(re.findall(r"^([\w ]+): .* ok$", output.out, re.MULTILINE)) == {*OPS, *FUSIONS}
