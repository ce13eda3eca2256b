"""Keeps a session's inputs and outputs on its GPU. `session.run` would copy each to or from the host in every call."""

from typing import Any

from greenprof.runtimes.recipes import onnx_steps
from greenprof.runtimes.recipes.onnx_steps import Feeds, Session


def gpu_of(session: Session) -> tuple[str, int] | None:
    """As ONNX Runtime names a device, or None for a session on the CPU."""
    if onnx_steps.device_of(session) not in ("cuda", "tensorrt"):
        return None
    return "cuda", int(session.get_provider_options()[session.get_providers()[0]].get("device_id", 0))


class BoundSession:
    def __init__(self, session: Session, device: tuple[str, int]) -> None:
        self._session, self._device = session, device
        self._placed: dict[str, tuple[Any, Any]] = {}  # each input's array, and its copy on the device

    def __call__(self, **feeds: object) -> list[Any]:
        """An array is copied to the device once, however often it is given."""
        for name, array in feeds.items():
            if name not in self._placed or self._placed[name][0] is not array:
                self._placed[name] = array, onnx_steps.runtime().OrtValue.ortvalue_from_numpy(array, *self._device)
        binding = self._session.io_binding()
        for name in feeds:
            binding.bind_ortvalue_input(name, self._placed[name][1])
        return onnx_steps.run_bound(self._session, binding, self._device)

    @staticmethod
    def can_take(feeds: Feeds) -> bool:
        """Text and sequences cannot be put on a device."""
        return all(getattr(getattr(array, "dtype", None), "kind", "O") in "biuf" for array in feeds.values())
