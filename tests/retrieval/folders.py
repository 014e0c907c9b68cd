"""Tiny checkpoints in the forms in which retrieval models and classifiers are published."""

import json

import tokenizers
import torch
import transformers

from tests import tiny

END = "<|endoftext|>"
TEXTS = [
    "Rivers rise in spring.",
    "",
    "Snow (and rain) falls on the hills, and then it melts. " * 2,
    "Été 雪",
    "Rivers run",
]


def edit_tokenizer(copy, appends_end=False):
    """Gives the tokenizer a "yes" and a "no". An embedding model's also appends the end token."""
    tokenizer = tokenizers.Tokenizer.from_file(path := str(copy.folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    if appends_end:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"$A {END}", pair=f"$A {END} $B {END}", special_tokens=[(END, tiny.ID[END])]
        )
    tokenizer.save(path)
    if (copy.folder / "preprocessor_config.json").exists():  # A processor reads no template from the tokenizer's files.
        (copy.folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    return copy.edit("tokenizer_config.json", additional_special_tokens=tiny.CONTROL[1:])


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def add_published_pipeline(folder, **pooling):
    """The sentence-transformers files of Qwen3-Embedding, which are in the format of its version 4."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    write_json(
        folder / "modules.json",
        [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
    )
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True, "include_prompt": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 48, **flags, **pooling})
    prompts = {"query": "Instruct: Find it\nQuery:", "document": ""}
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": None})
    return folder


def load_classifier(folder, **options):
    return transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, **options
    ).eval()


def write_classifier(source, folder, labels):
    model = load_classifier(source, num_labels=labels)
    model.config.get_text_config().pad_token_id = tiny.ID[END]
    model.score.weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    return tiny.write_input_files(folder, hasattr(model.config, "vision_config"))
