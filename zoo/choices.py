"""The choices and defaults that the command's help shows. This imports nothing, so that the help appears at once."""

BACKENDS = ("auto", "triton", "cpu", "reference")
SPECULATIONS = ("ngram", "mtp")

DEFAULT_MODEL = "Qwen3-0.6B"
FALLBACK_MODEL = "SmolLM2-135M"  # for when no model is named and the hub refuses the default
MAX_TOKENS = 4096  # of a reply, unless the call or the checkpoint gives a limit
MAX_RUNNING = 32  # requests in a step, unless `max_num_seqs` says otherwise
BATCH_TOKENS = {"cpu": 1024, "gpu": 16_384}  # in one pass that extracts features

# The server's limits.
MAX_REQUEST_PIXELS = 50_000_000
MAX_FRAMES = 768  # of a video; Qwen's processors take no more
MAX_REQUEST_TOKENS = 32 * MAX_TOKENS
SEND_SECONDS, SHUTDOWN_SECONDS = 60, 5

# `zoo parity`'s limit on the mean over tokens of the relative error, by the narrower of the two sides' activations.
PARITY_TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
