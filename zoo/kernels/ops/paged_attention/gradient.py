from typing import Any, NoReturn

from zoo.kernels.autograd import refuse


def paged_attention(*_: Any, **__: Any) -> NoReturn:
    refuse("paged_attention", "(`attention` with parent segments does)")
