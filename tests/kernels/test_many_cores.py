"""What can be counted and compared about more threads than there are cores here."""

import pytest
import torch

import zoo
from tests.cpu_launches import BLOCKS, decode_launches, stages
from zoo.kernels.cases import cases
from zoo.kernels.cpu_cases import cpu_cases

# These handle a token's few thousand activations, in about the time that a barrier takes.
SMALL = {"embed", "convert", "angles", "rms_norm", "arrange_inputs", "rotary", "merge", "gate", "route", "sort_pairs",
         "combine", "choose_tokens"}  # fmt: skip


@pytest.fixture
def with_threads():
    def run(count, work):
        torch.set_num_threads(count)
        return work()

    before = torch.get_num_threads()
    yield run
    torch.set_num_threads(before)


@pytest.mark.parametrize("format", [None, "affine4"])
@pytest.mark.parametrize(("name", "most_barriers"), [("Qwen3-0.6B", 13), ("Qwen3.5-35B-A3B", 22)])
def test_every_kernel_that_reads_weights_or_state_has_work_for_32_threads(metadata, name, most_barriers, format):
    found = stages(decode_launches(metadata(name), format, threads=32))
    narrow = {(kernel, programs) for kernel, programs in found if programs < 32 and kernel not in SMALL}
    # The shared expert has 512 channels, which are 16 strips of AVX-512.
    assert narrow <= ({("strips", 16)} if format and "A3B" in name else set())
    assert len(found) <= most_barriers * BLOCKS + 7


def test_no_kernel_depends_on_the_number_of_threads(with_threads):
    setting = "cpu", torch.device("cpu"), torch.float32, torch.bfloat16
    for case in [*cases(), *(case for case in cpu_cases() if "q4_k" in case.label)]:
        if not case.backward:
            one, five = (with_threads(count, lambda case=case: case.results(*setting)) for count in (1, 5))
            assert all(map(torch.equal, one, five)), (case.op, case.label)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_reply_does_not_depend_on_the_number_of_threads(checkpoint, with_threads, quantize):
    model = zoo.load(checkpoint("qwen3_5_moe"), device="cpu", quantize=quantize, prefix_memory=0)

    def reply():
        return model.generate([5, 6, 7] * 100, max_tokens=6, temperature=1, seed=0, ignore_eos=True, logprobs=True)

    assert with_threads(1, reply).logprobs == with_threads(7, reply).logprobs
