"""Files that are damaged, or that only stand in for the real ones."""

import json
import random

import pytest
import safetensors
import safetensors.torch
import torch

import zoo
from zoo.checkpoint.tensors import read_tensors

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4116\n"
FILES = [
    "config.json", "model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "chat_template.jinja", "preprocessor_config.json", "adapter_config.json", "adapter_model.safetensors",
]  # fmt: skip


def damaged(sound, generator):
    size = int.from_bytes(sound[:8], "little")
    header, body = json.loads(sound[8 : 8 + size]), sound[8 + size :]
    name, shift = generator.choice("abc"), generator.choice([-8, -4, 4, 8])
    odd = generator.choice([None, "4", 4.0, -1, True, [], [2.0], [0, 4, 8], {"k": 1}, "F16", "F99", 1e999, 2**70])
    match generator.randrange(8):
        case 0:
            header[name]["data_offsets"] = [offset + shift for offset in header[name]["data_offsets"]]
        case 1:
            header[name][generator.choice(["dtype", "shape", "data_offsets", "other"])] = odd
        case 2:
            header[generator.choice(["__metadata__", name, "d"])] = generator.choice([odd, header["a"]])
        case 3:
            del header[name]
        case 4:
            body = body[:shift] if shift < 0 else body + bytes(shift)
        case 5:
            header[name]["shape"] = [float(side) for side in header[name]["shape"]]
        case 6:
            place = generator.randrange(len(sound))
            return sound[:place] + bytes([generator.randrange(256)]) + sound[place + generator.randrange(2) :]
    text = json.dumps(header).encode(generator.choice(["utf-8"] * 8 + ["utf-8-sig", "utf-16"]))
    return len(text).to_bytes(8, "little") + text + body


def test_a_file_is_refused_exactly_if_the_safetensors_library_refuses_it(tmp_path):
    sound = safetensors.torch.save({"a": torch.ones(2, 2), "b": torch.ones(2), "c": torch.ones(4).half()})
    generator, path, refused = random.Random(0), tmp_path / "model.safetensors", 0
    for _ in range(400):
        path.write_bytes(contents := damaged(sound, generator))
        try:
            names = {name for name, _ in safetensors.deserialize(contents)}
        except safetensors.SafetensorError:
            refused += 1
            with pytest.raises(zoo.CheckpointError, match=r"model\.safetensors"):
                read_tensors(path)
        else:
            assert {tensor.name for tensor in read_tensors(path)} == names
    assert 200 < refused < 380


@pytest.fixture
def folder(copy_of, tmp_path):
    """A vision model with an adapter in the same folder."""
    folder = copy_of("qwen3_vl").folder
    zoo.load(folder, device="cpu").add_lora().save_adapter(tmp_path / "lora")
    for path in (tmp_path / "lora").iterdir():
        path.rename(folder / path.name)
    return folder


@pytest.mark.parametrize("name", FILES)
def test_a_pointer_or_a_dangling_link_is_named_in_place_of_any_file(folder, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).write_bytes(POINTER)
    with pytest.raises(zoo.CheckpointError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        zoo.load(folder)
    (folder / name).unlink()
    (folder / name).symlink_to("../../blobs/0123")
    with pytest.raises(zoo.CheckpointError, match=f"{name} is a link to .*blobs.*does not exist"):
        zoo.load(folder)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("chat_template.jinja", b"\n<!DOCTYPE html>\n<html>", "a web page"),
        ("chat_template.jinja", b"Entry not found", "a server's error message"),
        ("chat_template.jinja", b"../../blobs/0123abcd", "the text of a link"),
        ("chat_template.jinja", b"/annex/objects/SHA256E-s4116--00", "a git-annex pointer"),
        ("chat_template.jinja", bytes(4116), "filled with zeros"),
        ("generation_config.json", b'{"error":"Invalid username or password."}', "a server's error message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_stand_ins_are_named(copy_of, name, contents, message):
    copy = copy_of("qwen3")
    (copy.folder / name).write_bytes(contents)
    with pytest.raises(zoo.CheckpointError, match=f"{name} is {message}"):
        zoo.load(copy)


def test_a_pointer_that_nothing_reads_does_no_harm_and_is_not_saved(copy_of, tmp_path):
    copy = copy_of("qwen3")
    (copy.folder / "vocab.json").write_bytes(POINTER)
    zoo.load(copy).save(tmp_path / "out")
    assert not (tmp_path / "out/vocab.json").exists()
