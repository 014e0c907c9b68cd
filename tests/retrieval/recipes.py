"""Qwen's published recipes for its retrieval models, written out for transformers. Nothing here comes from zoo."""

import numpy as np
import torch
import torch.nn.functional as F

TASK = "Given a web search query, retrieve relevant passages that answer the query"
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)


def embed_texts(model, tokenizer, texts, max_length=8192):
    batch = tokenizer(texts, padding=True, padding_side="left", truncation=True, max_length=max_length)
    return F.normalize(model.base_model(**batch.convert_to_tensors("pt")).last_hidden_state[:, -1])


def reranking_batch(tokenizer, query, documents, task=TASK, max_length=8192):
    opening = tokenizer.encode(f"<|im_start|>system\n{JUDGE}<|im_end|>\n<|im_start|>user\n", add_special_tokens=False)
    ending = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n", add_special_tokens=False)
    middles = [f"<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}" for document in documents]
    cut = tokenizer(middles, truncation=True, max_length=max_length - len(opening) - len(ending))["input_ids"]
    rows = {"input_ids": [opening + middle + ending for middle in cut]}
    return tokenizer.pad(rows, padding_side="left", return_tensors="pt")


def rerank_texts(model, tokenizer, query, documents, task=TASK, max_length=8192, kept_logits=0):
    """The recipe computes the logits of every token, which `kept_logits=1` spares it."""
    batch = reranking_batch(tokenizer, query, documents, task, max_length)
    return _probability_of_yes(model(**batch, logits_to_keep=kept_logits).logits, tokenizer)


def embed_item(model, processor, item, instruction="Represent the user's input.", max_length=8192):
    inputs = _process(processor, instruction, _content(processor, item), truncation=True, max_length=max_length)
    return F.normalize(model.base_model(**inputs).last_hidden_state[:, -1])


def rerank_item(model, processor, query, document, task=None, max_length=10240):
    task = task or "Given a search query, retrieve relevant candidates that answer the query."
    content = [_text(f"<Instruct>: {task}"), _text("<Query>:"), *_content(processor, query)]
    inputs = _process(processor, JUDGE, [*content, _text("\n<Document>:"), *_content(processor, document)])
    ids = inputs["input_ids"][0]
    special = torch.isin(ids[:-5], torch.tensor(processor.tokenizer.all_special_ids))
    kept = F.pad(special | ((~special).cumsum(0) <= max_length - special.sum()), (0, 5), value=True)
    for name in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}:
        inputs[name] = inputs[name][:, kept]
    return _probability_of_yes(model(**inputs).logits, processor.tokenizer)


def _probability_of_yes(logits, tokenizer):
    return logits[:, -1, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(1)[:, 1]


def _text(text):
    return {"type": "text", "text": text}


def _content(processor, item):
    token = (2 * processor.image_processor.patch_size) ** 2
    content = []
    if isinstance(video := item.get("video"), str):
        content.append({"type": "video", "video": video, "fps": 1, "max_frames": 64})
    elif video:
        frames = [video[index] for index in np.linspace(0, len(video) - 1, min(64, len(video)), dtype=int)]
        content.append({"type": "video", "video": frames, "total_pixels": 7680 * token})
    if "image" in item:
        content.append({"type": "image", "image": item["image"], "min_pixels": 4 * token, "max_pixels": 1800 * token})
    return [*content, _text(item["text"])] if "text" in item else content or [_text("NULL")]


def _process(processor, system, content, **options):
    from qwen_vl_utils import process_vision_info

    messages = [{"role": "system", "content": [_text(system)]}, {"role": "user", "content": content}]
    images, videos, video_options = process_vision_info(
        messages,
        image_patch_size=processor.image_processor.patch_size,
        return_video_kwargs=True,
        return_video_metadata=True,
    )
    frames, metadata = map(list, zip(*videos, strict=True)) if videos else (None, None)
    return processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False),
        images=images, videos=frames, video_metadata=metadata, do_resize=False, return_tensors="pt",
        **video_options, **options,
    )  # fmt: skip
