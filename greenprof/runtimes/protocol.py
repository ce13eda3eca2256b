"""Defines what `benchmark`, `compare`, `optimize` and `sweep` need from whatever runs a model."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from greenprof.errors import ArgumentError, GreenprofError, describe, is_out_of_memory
from greenprof.results.graph_analysis import Analysis
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import Failures, Note, warning
from greenprof.results.records.steps import Symptoms
from greenprof.static.analyze import counted
from greenprof.torch_utils.example_inputs import Arguments

if TYPE_CHECKING:
    import torch

    from greenprof.runtimes.recipes.protocol import Example, Recipes
    from greenprof.tracing.flop_counter import FlopCount
    from greenprof.tracing.layer_table import LayerTrace


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model without timing it: where it runs, how large it is, and its MACs for one call."""

    device: str | None = None
    params: int | None = None
    model_bytes: int | None = None
    macs: int | None = None
    dtype: torch.dtype | None = None
    runs_layers_from_python: bool = True


@dataclass(frozen=True)
class RuntimeLayers:
    """The layer table of one call. Where its layers are torch modules, `trace` finds a module's rows."""

    rows: Sequence[LayerRow] = ()
    call_s: float | None = None
    outside_s: float | None = None
    backward_s: float | None = None
    trace: LayerTrace | None = None
    symptoms: Symptoms | None = None
    counted: FlopCount | None = None  # set where the rows' FLOPs come from watching a call's operators


class Runtime(abc.ABC):
    """One loaded model with its inputs. To add a runtime, subclass this in a new file and list it in `registry`."""

    model: object  # in the form that the user's accuracy function gets
    function: Callable[..., object]  # what is timed
    inputs: Arguments

    def __init__(self, model: object, inputs: object, device: str | None) -> None:
        self.failures = Failures()
        self.notes: list[Note] = []

    @staticmethod
    @abc.abstractmethod
    def accepts(model: object) -> bool: ...

    @abc.abstractmethod
    def facts(self, *, with_layers: bool) -> ModelFacts:
        """Describes the model. `with_layers` says that slow counting is wanted too."""

    @abc.abstractmethod
    def layers(self, call: Callable[[], object], calls: int, name: str) -> RuntimeLayers:
        """Times the layers in about `calls` further calls. `name` goes in the table's model column."""

    def recipes(self, examples: Sequence[Example] = (), *, is_list: bool = False) -> Recipes:
        """Gives the model's recipes, which calibrate on `examples`. `is_list` says that the user gave a list."""
        kind = type(self.model).__name__
        raise ArgumentError(
            f"Recipes apply to a torch module, a model's generate, an .onnx file or a session, and not to a {kind}."
        )

    def borrowed(self) -> contextlib.AbstractContextManager[object]:
        """Prepares the user's model for a whole measurement, and leaves it as it was found."""
        return contextlib.nullcontext()

    def calling(self) -> contextlib.AbstractContextManager[object]:
        """Gives the context to enter around calls, in each thread that makes them."""
        return contextlib.nullcontext()

    def readable(self, output: object) -> object:
        """Brings a call's output to the host, under its names if it has any."""
        return output

    def hint(self) -> str | None:
        """Gives the likely reason why a call on these inputs has failed."""
        return None

    @contextlib.contextmanager
    def failures_explained(self) -> Iterator[None]:
        """Turns a call's error into an ArgumentError with the `hint`, if there is one."""
        try:
            yield
        except Exception as error:
            if isinstance(error, GreenprofError) or is_out_of_memory(error) or not (hint := self.hint()):
                raise
            raise ArgumentError(f"The model fails on these inputs ({describe(error)}). {hint}") from error

    def release_memory(self) -> None:  # noqa: B027
        """Gives up what earlier calls left cached, so that the next call shows what it needs."""

    def analysis_of(self, model: object, inputs: object) -> Analysis | None:
        """Counts a model's graph, or adds a note that says why that failed."""
        try:
            return counted(model, inputs)
        except Exception as error:  # the timings are worth keeping without the counts
            self.notes.append(warning("macs_unknown", f"Its MACs could not be counted ({describe(error)})."))
            return None
