"""What config.json says of a sequence classifier's head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zoo.fields import Fields
from zoo.models.config.family import Family

_CLASS_ENDING = "ForSequenceClassification"
REGRESSION, SINGLE_LABEL, MULTI_LABEL = "regression", "single_label_classification", "multi_label_classification"


@dataclass(frozen=True)
class ClassifierConfig:
    labels: tuple[str, ...]  # the name of each logit
    pad_token_id: int | None  # The head reads the last token that is not this one.
    problem_type: str | None  # None if the labels of a call decide the loss


def read_classifier(top: Fields, text: Fields) -> ClassifierConfig | None:
    classes = top.values.get("architectures")
    if not isinstance(classes, (list, tuple)) or not any(str(name).endswith(_CLASS_ENDING) for name in classes):
        return None
    if top.values.get("problem_type") not in (None, REGRESSION, SINGLE_LABEL, MULTI_LABEL):
        top.refuse("problem_type", f"{REGRESSION}, {SINGLE_LABEL} or {MULTI_LABEL}")
    names = {str(index): str(name) for index, name in top.section("id2label").values.items()}
    names = names or _numbered(top.integer("num_labels", 2))
    if names.keys() != _numbered(len(names)).keys():
        top.refuse("id2label", "a name for each number from 0 on")
    pad_token_id = text.integer("pad_token_id", least=-1) if "pad_token_id" in text else None
    labels = tuple(names[str(index)] for index in range(len(names)))
    return ClassifierConfig(labels, pad_token_id, top.values.get("problem_type"))


def with_new_head(settings: Mapping[str, Any], family: Family, count: int) -> dict[str, Any]:
    """Returns the config.json of a classifier with `count` labels on the same decoder."""
    stem = family.architecture.rpartition("For")[0] + "Text" * family.model_type.endswith("_text")
    names = _numbered(count)
    return {
        **{key: value for key, value in settings.items() if key not in ("num_labels", "problem_type")},
        "architectures": [stem + _CLASS_ENDING],
        "id2label": names,
        "label2id": {name: int(index) for index, name in names.items()},
    }


def _numbered(count: int) -> dict[str, str]:
    return {str(index): f"LABEL_{index}" for index in range(count)}
