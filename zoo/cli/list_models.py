"""`zoo list`."""

from zoo.cli.table import column_widths, print_row
from zoo.errors import CheckpointError
from zoo.hub.cache import cached
from zoo.hub.locate import find_local, local_models
from zoo.hub.names import short_names


def run() -> None:
    rows = [("NAME", "HUB ID", "HERE")]
    rows += [(name, hub_id, str(find_local(name) or _cache_state(hub_id))) for name, hub_id in short_names().items()]
    listed = {row[2] for row in rows}
    rows += [(name, "", str(folder)) for name, folder in local_models().items() if str(folder) not in listed]
    widths = column_widths(rows)
    for row in rows:
        print_row(row, widths)


def _cache_state(hub_id: str) -> str:
    try:
        return "cached" if cached(hub_id) else ""
    except CheckpointError:
        return "cached, damaged"
