"""The ports' refusals of bad arguments and of other objects' states."""

from collections.abc import Mapping
from typing import Any

from raysample._checks import whole


def torch_seed(value: Any) -> int:
    """Returns `value` as an int that `torch.Generator.manual_seed` takes."""
    return whole("seed", value, -(2**63), 2**64 - 1)


def length(name: str, dataset: Any) -> int:
    try:
        return len(dataset)
    except TypeError:
        raise ValueError(f"{name} must have a len(), but is a {type(dataset).__name__} without one.") from None


def same_settings(state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Refuses a state saved under other settings, where its position would mean other rows."""
    for name, value in settings.items():
        if state.get(name) != value:
            raise ValueError(
                f"The state was saved with {name}={state.get(name)!r}, but here {name}={value!r}. Build the "
                f"{settings['type']} as it was built then. To resume on another number of ranks, use raysample.Ported."
            )
