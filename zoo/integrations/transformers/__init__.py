"""zoo's kernels inside a model of transformers: `patch(model)` puts them in, and `unpatch(model)` takes them out."""

from zoo.extras import require_extra

require_extra("parity", "zoo.integrations.transformers", "transformers")

from zoo.integrations.transformers.patching import patch, unpatch  # noqa: E402

__all__ = ["patch", "unpatch"]
