"""Time by Python function, from samples of the stack."""

from greenprof.results.records import record


@record
class FunctionRow:
    function: str
    file: str
    line: int
    package: str | None = None  # None for the user's own code
    self_s: float
    total_s: float
    error_s: float  # of `total_s`, at 95%


@record
class CallPath:
    """One box of the flame graph. Its times include its children's."""

    parent: int | None  # the number of an earlier path
    function: int  # the number of its row in the table of functions
    total_s: float
    other_s: float  # the part that is in no phase of a model's work
    folded: int = 0  # how many library frames just above it are left out
