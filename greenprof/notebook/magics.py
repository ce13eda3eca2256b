"""Implements the magics.

A `%%greenprofile` cell is rewritten so that IPython itself runs its body, exactly as it would a plain cell. The header
becomes a call of `CellProfiler.start`, and `StopAfterBody` adds the calls of `at` and `stop`.
"""

import ast
import contextlib
import linecache
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import cell_magic, leading_indent
from IPython.core.magic import needs_local_scope, no_var_expand

from greenprof._util.interrupts import HeldInterrupts
from greenprof._util.patching import Function, Patch, hide_this_frame
from greenprof.errors import GreenprofError
from greenprof.memory.in_use import memory_in_use
from greenprof.notebook import flags, journal
from greenprof.notebook.journal import Journal
from greenprof.notebook.live_line import LiveLine
from greenprof.profiling.recording import Recording
from greenprof.results.result import is_finished
from greenprof.totals import ledger
from greenprof.totals.spending import spendings_of
from greenprof.totals.total import total
from greenprof.tracing.stacks.source import Source
from greenprof.views import display

# A cell that has its own header, or that steers or reports the profiling. `%greenprofile` on a line is neither.
# greenprof's own magics, and a cell whose one line only reads the total.
_NOT_PROFILED_UNASKED = re.compile(
    r"^\s*(%%greenprofile|%greenprof|%greenreport)\b|\A\s*(\w+ = |print\()?(gp|greenprof)\.total\(.*\s*\Z", re.MULTILINE
)
_PROFILER = "get_ipython()._greenprof"
_HEADER = re.compile(r"%%greenprofile(?:[ \t]+(?P<flags>.*?))?\s*")


@dataclass(eq=False)
class _OpenProfile:
    """Holds a profile that a magic has started and not yet finished."""

    depth: int
    flags: flags.Flags
    live: LiveLine | None
    recording: Recording
    is_brief: bool


class CellProfiler:
    """Holds the magics and their state. It lives on the shell as `_greenprof`, where rewritten cells find it."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._open: list[_OpenProfile] = []
        self._depth = 0  # %%capture and its like run a cell within the cell
        self._journal = Journal(shell.history_manager.input_hist_raw)
        self._profiles_every_cell = self._is_due = self._covers_the_cell = self._is_interrupted = False
        self._late_interrupt: KeyboardInterrupt | None = None
        self._undo = contextlib.ExitStack()
        self._detached_in: int | None = None
        self._tracebacks = Patch(shell, "showtraceback", self._stopping_first)

    def attach(self) -> None:
        """Registers the magics, the rewriting of cells, and the callbacks round each cell."""
        shell, undo = self._shell, self._undo
        self._detached_in = None
        for registry, item in [
            (shell.input_transformers_cleanup, rewrite_header),
            (shell.ast_transformers, StopAfterBody(shell, self._takes_next_cell, self._takes_interrupt)),
        ]:
            registry.append(item)
            undo.callback(_remove_if_there, registry, item)
        for event, callback in [("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)]:
            shell.events.register(event, callback)
            undo.callback(shell.events.unregister, event, callback)
        shell.register_magic_function(self.greenprofile, "line_cell")
        undo.callback(shell.magics_manager.magics["cell"].pop, "greenprofile", None)
        shell.register_magic_function(self.greenprof, "line")
        shell.register_magic_function(self.greenreport, "line")
        for name in ("greenprofile", "greenprof", "greenreport"):
            undo.callback(shell.magics_manager.magics["line"].pop, name, None)
        undo.callback(self._finish_down_to, 0, None)

    def detach(self) -> None:
        """Undoes `attach`, and finishes any open profile."""
        if self._detached_in is None:
            self._detached_in = self._shell.execution_count
        self._undo.close()

    @property
    def is_being_reloaded(self) -> bool:
        return bool(self._detached_in == self._shell.execution_count)

    def start(self, line: str | None = None) -> None:
        """Starts profiling a rewritten cell. Without a header's `line`, this is `%greenprof on` at work."""
        filename = sys._getframe(1).f_code.co_filename
        given = flags.parse(line or "")
        restore_header(filename, line or "")
        self._covers_the_cell = True
        self._begin(given, Source.of_file(filename, 1 if line is None else 2), is_brief=line is None)

    def _begin(self, given: flags.Flags, source: Source, *, is_brief: bool = False) -> None:
        name = given.name or f"cell {len(self._shell.history_manager.input_hist_raw) - 1}"
        try:
            recording = Recording(name, given.options)
        except GreenprofError as error:
            raise UsageError(f"{error} Nothing was run.") from None
        is_live = display.in_notebook() and not given.is_quiet
        live = None
        with recording.failures.contained("Showing progress"):
            live = LiveLine(self._shell, recording.current_place, only_warns=is_brief) if is_live else None
        self._tracebacks.apply()
        self._open.append(_OpenProfile(self._depth, given, live, recording, is_brief))
        recording.start(live.update if live else None, source)

    def at(self, line: int) -> None:
        """Notes that the cell's statement on this line begins."""
        if self._open:
            self._open[-1].recording.statement_begins(line)

    def stop(self, value: Any = None) -> Any:
        """Stops the clock, and passes on the value of the cell's last expression."""
        if self._open:
            self._open[-1].recording.stop()
        return value

    @no_var_expand
    @needs_local_scope
    def greenprofile(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        """Measure the time, memory and energy of a cell or a statement, down to the PyTorch layer.

            %%greenprofile [NAME] [OPTIONS]
            %greenprofile [OPTIONS] STATEMENT

        NAME          what greenprof.runs(NAME) finds the run by
        -o VARIABLE   store the run in this variable
        --memory      follow every tensor, to split the peak by kind and by layer
        --exact       on a GPU, time every layer in every call instead of a sample
        --no-layers   do not time torch modules
        --no-energy   do not read the energy sensors
        --ops         also record torch's operators, which is slow
        --roofline    count FLOPs, and give the MFU and what bounds each layer
        --items N     how many samples or tokens the code handles
        --idle        first measure idle power for a second
        --autosave F  save the run to the file F every few seconds, in case the kernel dies
        --quiet       show nothing
        """
        __tracebackhide__ = True
        # A cell comes this way only when it is not rewritten: under another magic, or from run_cell_magic.
        line, source = flags.split_statement(line) if cell is None else (line, cell)
        steps = self._compile(source)
        self._covers_the_cell |= cell is not None
        given, already_open, value = flags.parse(line), len(self._open), None
        try:
            self._begin(given, Source.of_file(steps[0].co_filename))
            for code in steps:
                value = eval(code, self._shell.user_global_ns, local_ns)
        except BaseException as error:
            hide_this_frame(error)
            if len(self._open) > already_open:
                self._finish(error)
            raise
        self._finish(None)
        return None if source.rstrip().endswith(";") else value

    def greenprof(self, line: str) -> None:
        """`%greenprof on` profiles each following cell, `%greenprof off` stops, and `%greenprof` shows the total.

        `%greenprof memory` lists what keeps tensors, arrays and DataFrames alive.
        """
        word = line.partition("#")[0].strip().lower()
        if word not in ("on", "off", "memory", ""):
            raise UsageError(f"%greenprof takes on, off, memory or nothing, not {word!r}.")
        if word == "memory":
            display.show(memory_in_use())
        elif word:
            self._profiles_every_cell = word == "on"
        elif (so_far := total()).records.table:
            display.show_summary(journal.cost_page(self._journal.costs(), so_far))
        else:
            print(f"No cell has been profiled yet. Use %greenprof on, or %%greenprofile.\n{journal.OF_THE_NOTEBOOK}")

    def greenreport(self, line: str) -> None:
        """Write this notebook as one HTML file, with results newer than the last save too. Save it first.

        %greenreport [FILE.html] [--notebook PATH]
        """
        from greenprof.notebook import kernel_report  # it imports nbconvert, which is slow

        target, notebook = flags.parse_report(line)
        try:
            print(kernel_report.write_report(self._shell, self._journal, notebook, target))
        except GreenprofError as error:
            raise UsageError(str(error)) from None

    def _takes_next_cell(self) -> bool:
        is_due, self._is_due = self._is_due, False
        return is_due

    def _compile(self, source: str) -> list[Any]:
        """Compiles the statements, then the last expression if there is one."""
        shell = self._shell
        source = shell.transform_cell(source)
        filename = shell.compile.cache(source, shell.execution_count)
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename=filename))
        last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        steps = [shell.compile(tree, filename, "exec")]
        return steps if last is None else [*steps, shell.compile(ast.Expression(last), filename, "eval")]

    def _stopping_first(self, show: Function, _: Callable[[], bool]) -> Function:
        """Wraps IPython's `showtraceback`. Formatting one takes tens of milliseconds, which are not the cell's."""

        def showtraceback(*args: Any, **kwargs: Any) -> Any:
            ends_the_cell = sys._getframe(1).f_code.co_name == "run_code"
            if ends_the_cell and self._open and self._open[-1].depth >= self._depth:
                self.stop()
            return show(*args, **kwargs)

        return showtraceback

    def _before_cell(self, info: Any) -> None:
        try:
            with HeldInterrupts():
                self._depth += 1
                is_outermost = self._depth == 1
                is_own = _NOT_PROFILED_UNASKED.search(info.raw_cell)
                self._is_due = self._profiles_every_cell and is_outermost and not is_own
                if is_outermost:
                    self._covers_the_cell = False
                    self._journal.cell_began(info)
        except KeyboardInterrupt:  # IPython would print it as our failure, and run the cell all the same
            self._is_interrupted = True

    def _takes_interrupt(self) -> bool:
        is_interrupted, self._is_interrupted = self._is_interrupted, False
        return is_interrupted

    def _after_cell(self, result: Any) -> None:
        # A blank cell has no pre_run_cell. A cancelled `await` has no result.
        if result is not None and not result.info.raw_cell.strip():
            return
        depth, self._depth = self._depth, max(0, self._depth - 1)
        error = KeyboardInterrupt() if result is None else result.error_in_exec
        try:
            self._finish_down_to(depth, error, ends_the_cell=not self._depth)
        except KeyboardInterrupt as interrupt:  # IPython would print it as our failure, and go on to the next cell
            self._late_interrupt = interrupt.with_traceback(None)
        if not self._depth:
            self._end_outermost_cell(result, error)

    def _end_outermost_cell(self, result: Any, error: BaseException | None) -> None:
        interrupt, self._late_interrupt, self._is_interrupted = self._late_interrupt, None, False
        if result is None:
            info, number = None, len(self._shell.history_manager.input_hist_raw) - 1
        else:
            info, number = result.info, result.execution_count
            if interrupt and result.success:
                result.error_in_exec = interrupt  # the kernel reads this for its reply, and so Run All stops
                self._shell.showtraceback((KeyboardInterrupt, interrupt, None), exception_only=True)
        self._journal.cell_ended(info, number, error, is_profiled=self._covers_the_cell)
        ledger.cell_ending.reach()

    def _finish_down_to(self, depth: int, error: BaseException | None, *, ends_the_cell: bool = False) -> None:
        if self._open and self._open[-1].depth >= depth:
            try:
                self._finish(error, ends_the_cell=ends_the_cell)
            finally:  # an interrupt while one run is drawn must not leave the next one open
                self._finish_down_to(depth, error, ends_the_cell=ends_the_cell)

    def _finish(self, error: BaseException | None, *, ends_the_cell: bool = False) -> None:
        """Finishes the innermost open profile, and shows its run."""
        profile = self._open[-1]
        try:
            run = profile.recording.finish(error)
        finally:
            with HeldInterrupts():
                self._close(profile, error)
        if not is_finished(run):  # it was interrupted before it began
            return
        if profile.is_brief and not run.records.out_of_memory:
            display.show_briefly(run)
        elif not profile.flags.is_quiet:
            display.show(run)
        if ends_the_cell and not profile.flags.is_quiet:
            ledger.note_as_saved(spendings_of(run))

    def _close(self, profile: _OpenProfile, error: BaseException | None) -> None:
        self._open.remove(profile)
        run = profile.recording.finish(error)  # in case an interrupt cut the first attempt short
        self._tracebacks.undo()
        if profile.live:
            profile.live.close()
        if profile.flags.variable and is_finished(run):
            self._shell.user_ns[profile.flags.variable] = run


def _remove_if_there(registry: list[Any], item: Any) -> None:
    if item in registry:  # IPython drops a transformer that raises
        registry.remove(item)


def install(shell: Any) -> None:
    """Gives a shell the magics."""
    uninstall(shell)
    # After %reload_ext, `%greenprof on` still holds, and so do the costs so far.
    if not (hasattr(shell, "_greenprof") and shell._greenprof.is_being_reloaded):
        shell._greenprof = CellProfiler(shell)
    shell._greenprof.attach()


def uninstall(shell: Any) -> None:
    if profiler := getattr(shell, "_greenprof", None):
        profiler.detach()


def rewrite_header(lines: list[str]) -> list[str]:
    """Swaps a cell's header for a call, on the same line. IPython calls this several times for one cell."""
    header = _HEADER.fullmatch(lines[0]) if lines else None
    if header is None:
        return lines
    blank = next((count for count, line in enumerate(lines[1:]) if line.strip()), len(lines) - 1)
    body = cell_magic(leading_indent(lines[1 + blank :]))  # a stacked %%magic
    return [f"{_PROFILER}.start({header['flags'] or ''!r})\n", *["\n"] * blank, *body]


# Keeps it out of the terminal's check for a complete cell, which would run the header alone on Enter.
rewrite_header.has_side_effects = True  # type: ignore[attr-defined]


def restore_header(filename: str, flags: str) -> None:
    """Makes tracebacks quote the user's header. It becomes a comment, since they parse what they quote."""
    lines = linecache.getlines(filename)
    if lines and lines[0].startswith(f"{_PROFILER}.start("):
        lines[0] = f"# %%greenprofile {flags}\n"


class StopAfterBody:
    """Marks where each statement begins, and stops the clock after the last, before its value is formatted."""

    def __init__(self, shell: Any, takes_next_cell: Callable[[], bool], takes_interrupt: Callable[[], bool]) -> None:
        self._shell, self._takes_next_cell, self._takes_interrupt = shell, takes_next_cell, takes_interrupt

    def visit(self, tree: ast.AST) -> ast.AST:
        if not isinstance(tree, ast.Module) or not tree.body:
            return tree
        if self._takes_interrupt():  # it came just before the cell, which must not run
            return ast.parse("raise KeyboardInterrupt")
        if self._takes_next_cell() and not _is_start(tree.body[0]):
            tree.body.insert(0, _call("start()", tree.body[0]))
        if not _is_start(tree.body[0]):
            return tree
        # These must come first in a module, and take no time.
        futures = [n for n in tree.body if isinstance(n, ast.ImportFrom) and n.module == "__future__"]
        start, *statements = (node for node in tree.body if node not in futures)
        body = [*futures, start, *(part for node in statements for part in (_call(f"at({node.lineno})", node), node))]
        statement: Any = _call("stop()", body[-1])
        stop = statement.value
        if isinstance(last := body[-1], ast.Expr):
            stop.args, body = [last.value], body[:-1]
        elif isinstance(last, ast.Assign) and self._shell.ast_node_interactivity == "last_expr_or_assign":
            stop.args, last.value = [last.value], stop
            return ast.Module(body, tree.type_ignores)
        tree.body = [*body, statement]
        return tree


def _call(method: str, place: ast.stmt) -> ast.stmt:
    statement = ast.parse(f"{_PROFILER}.{method}").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _is_start(node: ast.stmt) -> bool:
    if not isinstance(node, ast.Expr) or not isinstance(node.value, ast.Call):
        return False
    return isinstance(node.value.func, ast.Attribute) and ast.unparse(node.value.func) == f"{_PROFILER}.start"
