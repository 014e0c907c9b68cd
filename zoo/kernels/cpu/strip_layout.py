"""The buffers of a product in strips, which `strips.py` explains."""

from zoo.kernels.cpu.simd import LANES
from zoo.kernels.rounding import INPUT_GROUP

VECTORS = 2
STRIP = VECTORS * LANES  # rows of a weight
CHUNK = 256  # columns; every block of a packing fits it evenly
STEP = INPUT_GROUP  # columns of a chunk that are multiplied at a time
STEPS = CHUNK // STEP

# One step of one token's rounded inputs, in words: 32 bytes, and then these floats. An input is byte * scale + offset.
CODE_WORDS = STEP // 4
INPUT_SCALE, INPUT_OFFSET, INPUT_SUM, EARLY_INPUT_SUM = range(CODE_WORDS, CODE_WORDS + 4)
INPUT_WORDS = CODE_WORDS + 4

# One step of a strip's integer weights, in words for each row: 32 signed codes, and then these floats. A weight is
# code * scale + minimum. There is room for two scales and two minima, since some formats have groups of 16.
SCALED_CODE_SUM, SCALES, MINIMA = CODE_WORDS, CODE_WORDS + 1, CODE_WORDS + 3
WEIGHT_WORDS = CODE_WORDS + 5
INTEGER_CHUNK_WORDS = STEPS * WEIGHT_WORDS * STRIP

FLOAT_INPUT_PITCH = CHUNK + 32  # Tokens that lie a power of two apart would share sets of the cache.
