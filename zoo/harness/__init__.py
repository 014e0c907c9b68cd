"""zoo as a model of lm-evaluation-harness. `ZooLM` is public, and importing it registers the name "zoo"."""

from zoo.extras import require_extra

require_extra("eval", "evaluation", "lm_eval")

from zoo.harness.model import ZooLM  # noqa: E402

__all__ = ["ZooLM"]
