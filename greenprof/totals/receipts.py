"""Writes and reads receipts. A receipt is an invisible output in a notebook that says what its cell's work used."""

import json
from collections.abc import Sequence
from typing import Annotated

from greenprof.errors import FileError
from greenprof.results.publishing import published
from greenprof.results.records import plain
from greenprof.results.records.spending import Spending

MIME = "application/vnd.greenprof.spent"
_VERSION = 1


def bundle(spendings: Sequence[Spending]) -> dict[str, str]:
    """Gives a receipt's data by MIME type. The empty text keeps a front end from saying that it cannot show it."""
    from greenprof.results.embedding import squeezed

    rows = plain(published(list(spendings)))
    rows = [{field: value for field, value in row.items() if value is not None} for row in rows]
    return {"text/plain": "", MIME: squeezed(json.dumps({"format_version": _VERSION, "spent": rows}))}


def read(packed: str | list[str]) -> list[Spending]:
    """Gives the work that a receipt holds."""
    import pydantic

    from greenprof.results.embedding import unsqueezed

    try:
        content = json.loads(unsqueezed(packed))
        if content["format_version"] <= _VERSION:
            return pydantic.TypeAdapter(Annotated[list[Spending], pydantic.FailFast()]).validate_python(
                content["spent"]
            )
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError("The record of a cell's work is damaged.") from error
    raise FileError("The record of a cell's work is from a newer version of greenprof. Upgrade to count it.")


def publish(spendings: Sequence[Spending]) -> None:
    """Adds a receipt to the running cell's outputs."""
    from IPython.display import display

    display(bundle(spendings), raw=True)
