"""What the callbacks share: their options, their run, and a base class that is found only when one is made."""

import dataclasses
import functools
from typing import Any, Self

from greenprof._util.arguments import check_name
from greenprof.errors import ArgumentError, suggestion
from greenprof.integrations.training_profile import TrainingProfile
from greenprof.profiling.instruments import ProfileOptions
from greenprof.profiling.recording import Autosave
from greenprof.results.run import Run

CHECKPOINT_KEY = "greenprof"  # under which a trainer's checkpoint keeps the totals so far


class ProfilingCallback:
    """An instance also derives from its framework's callback class. The class itself needs no framework."""

    _declared_class: type["ProfilingCallback"]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        declared = vars(cls).get("_declared_class", cls)
        return object.__new__(_joined(declared, cls._framework_classes()))

    def __init__(self, name: str | None = None, **options: Any) -> None:
        check_name(name)
        self._name, self._options = name, _checked(options)
        self._profile: TrainingProfile | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """pickle could not find the joined class by its name."""
        return _blank, (self._declared_class,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and no run."""
        return vars(self) | {"_profile": None}

    @property
    def run(self) -> Run | None:
        """The profile of the latest training. It is None until that has ended."""
        return self._profile.run if self._profile else None

    @staticmethod
    def _framework_classes() -> tuple[type, ...]:
        raise NotImplementedError

    def _start_profile(self, earlier: object, *, is_first_rank: bool) -> TrainingProfile:
        """`earlier` is what the checkpoint that training resumes from holds under `CHECKPOINT_KEY`."""
        if self._profile:  # it is still open only if nothing told us that the last training had stopped
            self._profile.finish(KeyboardInterrupt("Training began again before it had ended"))
        # The ranks would overwrite each other's file.
        options = self._options if is_first_rank else dataclasses.replace(self._options, autosave=None)
        self._profile = TrainingProfile(earlier)
        self._profile.start(self._name, options)
        return self._profile


@functools.cache
def _joined(declared: type, framework_classes: tuple[type, ...]) -> Any:
    names = {"__module__": declared.__module__, "__qualname__": declared.__qualname__, "__doc__": declared.__doc__}
    missing = [base for base in framework_classes if not issubclass(declared, base)]
    return type(declared.__name__, (declared, *missing), names | {"_declared_class": declared})


def _blank(declared: type[ProfilingCallback]) -> ProfilingCallback:
    return declared.__new__(declared)


def _checked(given: dict[str, Any]) -> ProfileOptions:
    """A mistake must be raised now, because nothing of ours may raise once training has begun."""
    known = [field.name for field in dataclasses.fields(ProfileOptions)]
    for name in given:
        if name not in known:
            raise ArgumentError(f"There is no option {name!r}. {suggestion(name, known)}")
    options = ProfileOptions(**given)
    if options.autosave is not None:
        Autosave(options.autosave)  # this checks its folder
    return options
