"""Small tasks in the harness's format, with questions that a model wrote for these tests."""

import json

QUESTIONS = [
    ("Which animal barks?", ["a cat", "a dog", "a goldfish in a bowl"], 1),
    ("What is frozen water called?", ["ice", "steam", "sand"], 0),
    ("Which city is the capital of France?", ["Rome", "Buenos Aires", "Paris"], 2),
    ("How many legs does a spider have?", ["two", "eight", "one hundred and four"], 1),
    ("What do bees make?", ["honey", "glass", "wool and leather"], 0),
    ("Which is the largest?", ["a pebble", "a teacup", "the Sun"], 2),
]
_ASKED = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_target": "{{choices[answer]}}"}
_TASKS = {
    "choose": {**_ASKED, "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "answer": {**_ASKED, "output_type": "generate_until", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8}},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
}
_METRICS = {"choose": ["acc", "acc_norm"], "answer": ["exact_match"], "read": ["bits_per_byte"]}


def write(folder):
    """JSON is YAML too."""
    data = folder / "questions.jsonl"
    rows = (dict(zip(("question", "choices", "answer"), row, strict=True)) for row in QUESTIONS)
    data.write_text("\n".join(map(json.dumps, rows)))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    for name, task in _TASKS.items():
        metrics = [{"metric": metric} for metric in _METRICS[name]]
        common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "metric_list": metrics}
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))
    return folder
