"""Weights that are stored just as the kernels take them: Qwen's FP8, and whatever zoo has saved in its own layout.

The codes have the weight's name, and the suffix of the scales says the format. zoo's own layout adds the weight's shape
and, if they are reordered, its columns.
"""

from zoo.checkpoint.quantized.companions import Companions, expect_shape, stated_shape
from zoo.checkpoint.readable import DerivedTensor, part_of
from zoo.checkpoint.tensors import FLOATS, StoredTensor
from zoo.errors import CheckpointError, KernelError
from zoo.kernels.format import FORMATS
from zoo.kernels.quantized import Matrix, Quantized

SHAPE, COLUMNS = "_shape", "_columns"


def own_suffix(format_name: str) -> str:
    return f"_scales_{format_name}"


def read(values: StoredTensor, companions: Companions, attribute: str) -> DerivedTensor | None:
    suffixes = (
        (format, attribute + suffix)
        for format in FORMATS.values()
        for suffix in (own_suffix(format.name), format.scales_suffix)
        if suffix and attribute + suffix in companions
    )
    format, scales_name = next(suffixes, (None, ""))
    if format is None or len(values.shape) < 2:
        return None
    if values.raw_dtype != format.value_dtype:
        raise CheckpointError(
            f"{values.name} is stored as {values.format}, which does not fit its {format.name} scales"
        )
    scales = companions.require(scales_name, FLOATS)
    sources, columns = [values, scales], None
    shape = (*values.shape[:-1], values.shape[-1] * format.block[1] // format.values_per_block)  # with any padding
    if attribute + SHAPE in companions:
        sources.append(companions.require(attribute + SHAPE, ("I64",)))
        shape = stated_shape(sources[-1], len(shape))
    expected_values, expected_scales = format.shapes(shape)
    expect_shape(values, expected_values)
    expect_shape(scales, expected_scales)
    if attribute + COLUMNS in companions:
        sources.append(columns := companions.require(attribute + COLUMNS, ("I64",)))
        expect_shape(columns, (*shape[:-2], 1, shape[-1]))
        if not 0 <= (places := columns.copy()).min() <= places.max() < shape[-1]:
            raise CheckpointError(f"{columns.name} names columns that the weight lacks; the checkpoint is damaged")

    def reader(rows: slice) -> Matrix:
        whole = Quantized(values.raw(), scales.raw(), shape[-1], format.name, columns.raw() if columns else None)
        try:
            whole.check()
        except KernelError as error:
            raise CheckpointError(f"{values.name} is damaged: {error}") from error
        return part_of(whole, rows)

    return DerivedTensor(
        values.name, shape, scales.dtype, sources, reader, quantization=format.name, reordered=columns is not None
    )
