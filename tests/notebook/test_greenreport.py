"""%greenreport: which notebook it takes for its own, and what it does when the saved file is behind the kernel."""

import os
import re
import time
import uuid

import nbformat
import pytest
from nbformat.v4 import new_code_cell, output_from_msg

from tests.support.kernels import Kernel, notebook_of

pytestmark = pytest.mark.slow

SAVE = "Save the notebook, and run %greenreport again."


class Editor:
    """Runs and saves a notebook as a front end does, with no server. `ids` is what it calls its cells."""

    def __init__(self, kernel, path, ids):
        self.kernel, self.path, self.ids = kernel, path, ids
        self.notebook = notebook_of()
        self.restart()

    def restart(self):
        """What a restart changes for greenprof, without the seconds that a new kernel takes to import it."""
        self._execute(
            f"""%cd {self.path.parent}
shell = get_ipython()
shell.extension_manager.unload_extension("greenprof")
vars(shell).pop("_greenprof", None)
shell.history_manager.input_hist_raw[1:] = []
shell.execution_count, shell.starting_dir, __session__ = 1, {str(self.path.parent)!r}, {str(self.path)!r}
__import__("greenprof.results.history").results.history._history.clear()""",
            silent=True,
        )

    def add(self, *sources):
        for source in sources:
            self.notebook.cells.append(cell := new_code_cell(source))
            self.run(cell)
        return cell

    def run(self, cell):
        cell_id = {"the file's": cell.id, "its own": f"cell:{cell.id}", "none": None}[self.ids]
        reply = self._execute(cell.source, cell_id)
        kinds = ("stream", "display_data", "execute_result", "error")
        cell.outputs = [output_from_msg(message) for message in reply.messages if message["msg_type"] in kinds]
        cell.execution_count = reply.contents("execute_input")[0]["execution_count"]

    def run_all(self):
        for cell in self.notebook.cells:
            self.run(cell)

    def save(self, path=None):
        nbformat.write(self.notebook, path or self.path)
        os.utime(path or self.path, (time.time(),) * 2)  # a file system's own clock lags by milliseconds

    def report(self, arguments=""):
        reply = self._execute(f"%greenreport {arguments}", None if self.ids == "none" else uuid.uuid4().hex)
        assert not (errors := reply.contents("error")), "\n".join(errors[0]["traceback"])
        return reply.printed

    @property
    def page(self):
        return self.path.with_suffix(".html").read_text()

    def _execute(self, code, cell_id=None, silent=False):
        client, content = self.kernel.client, {"code": code, "silent": silent, "store_history": not silent}
        message = client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        client.shell_channel.send(message)
        return self.kernel.collect(message["header"]["msg_id"])


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    yield kernel
    kernel.close()


@pytest.fixture(params=["the file's", "its own", "none"])
def editor(request, kernel, tmp_path):
    editor = Editor(kernel, tmp_path / "work.ipynb", request.param)
    editor.add("%load_ext greenprof\nimport greenprof as gp", "print('ordinary', 'output')")
    editor.add("with gp.profile('first') as run: pass\nrun", "%%greenprofile second --quiet\npass", "run")
    editor.save()
    return editor


def profiles_in(page):
    return int(re.search(r"in (\d+) profiles?", page)[1])


def test_a_saved_notebook_is_named_and_whole(editor):
    assert editor.report() == "Wrote work.html from work.ipynb.\n"
    assert (profiles_in(editor.page), "ordinary output" in editor.page) == (2, True)


@pytest.mark.parametrize("restarts", [False, True])
def test_run_all_counts_each_result_once_and_asks_for_a_save(editor, restarts):
    if restarts:
        editor.restart()
    editor.run_all()
    assert SAVE in editor.report()
    assert (profiles_in(editor.page), "was not saved" in editor.page) == (2, True)
    editor.save()
    assert SAVE not in editor.report()
    assert (profiles_in(editor.page), "ordinary output" in editor.page) == (2, True)


def test_an_edited_cell_keeps_only_its_last_result_and_a_deleted_one_none(editor):
    cell = editor.notebook.cells[3]
    cell.source = "%%greenprofile edited --quiet\npass"
    editor.run(cell)
    editor.add("%%greenprofile discarded --quiet\npass")
    del editor.notebook.cells[-1]
    editor.save()
    assert SAVE not in editor.report()
    assert (profiles_in(editor.page), "edited" in editor.page, "discarded" in editor.page) == (2, True, False)


def test_cells_that_are_newer_than_the_save_bring_their_results(editor):
    editor.run(editor.add("%%greenprofile newer --quiet\npass"))
    if editor.ids != "none":  # without ids, an edited cell cannot be told from a new one
        editor.notebook.cells[2].source = "with gp.profile('edited') as run: pass\nrun"
        editor.run(editor.notebook.cells[2])
        editor.run(editor.notebook.cells[4])
    assert SAVE in editor.report()
    assert (profiles_in(editor.page), "Cell 6: newer" in editor.page) == (3, True)


def test_cells_with_one_source_each_keep_their_result(editor):
    editor.add(*["with gp.profile('twin'): pass"] * 2)
    editor.save()
    editor.run_all()
    editor.report()
    assert profiles_in(editor.page) == 4


def test_a_renamed_notebook_is_found_by_its_contents(editor):
    editor.path.rename(editor.path.with_name("renamed.ipynb"))
    nbformat.write(notebook_of("%load_ext greenprof", "private = 1"), editor.path)
    assert editor.report("out.html") == "Wrote out.html from renamed.ipynb.\n"


@pytest.mark.parametrize("doubt", ["moved away", "copied"])
def test_it_refuses_when_it_is_unsure(editor, doubt):
    if doubt == "copied":
        editor.save(editor.path.with_name("copy.ipynb"))
    else:
        nbformat.write(notebook_of("%load_ext greenprof\nimport greenprof as gp", "private = 1"), editor.path)
    assert "%greenreport --notebook PATH" in editor.report()
    assert list(editor.path.parent.glob("*.html")) == []
    assert "Wrote work.html from work.ipynb." in editor.report("--notebook work.ipynb")


def test_a_notebook_that_cells_were_pasted_from_is_not_taken(kernel, tmp_path):
    nbformat.write(notebook_of("shared = 1", "private = 1"), tmp_path / "private.ipynb")
    editor = Editor(kernel, tmp_path / "new.ipynb", "none")
    editor.save()
    editor.add("%load_ext greenprof", "shared = 1")
    assert "no report was written" in editor.report()


def test_without_a_file_it_holds_the_kernels_results(editor):
    editor.path.unlink()
    assert "file was not found" in editor.report("work.html")
    assert profiles_in(editor.page) == 2


def test_a_progress_bar_gets_its_last_state_from_the_kernel(kernel, tmp_path):
    editor = Editor(kernel, tmp_path / "work.ipynb", "none")
    editor.add("%load_ext greenprof", "from tqdm.auto import trange\nfor _ in trange(17): pass")
    editor.save()
    editor.report()
    assert "17/17" in editor.page


def test_colab_is_asked_for_the_notebook(kernel, tmp_path):
    editor = Editor(kernel, tmp_path / "work.ipynb", "none")
    editor.add("%load_ext greenprof", "print('ordinary', 'output')")
    editor.save(tmp_path / "in the browser")
    kernel.run("""import json, sys, types
answers = {"get_ipynb": {"ipynb": json.load(open("in the browser"))}}
sys.modules["google.colab._message"] = types.SimpleNamespace(blocking_request=lambda kind, **_: answers[kind])""")
    said = editor.report("work.html")
    kernel.run("del sys.modules['google.colab._message']")
    assert ("open in Colab" in said, "ordinary output" in editor.page) == (True, True)


def test_a_cell_that_was_edited_and_cleared_before_the_save_stays_so(editor):
    cell = editor.add("with gp.profile('private-name'): token = 'private-token'")
    cell.source, cell.outputs, cell.execution_count = "token = ...", [], None
    editor.save()
    assert SAVE not in editor.report()
    assert (profiles_in(editor.page), "private-" in editor.page) == (2, False)


@pytest.mark.parametrize("ids", ["the file's", "its own", "none"])
def test_results_from_before_the_extension_was_loaded_count_once(kernel, tmp_path, ids):
    editor = Editor(kernel, tmp_path / "work.ipynb", ids)
    cell = editor.add("import greenprof as gp", "with gp.profile('early') as run: pass\nrun")
    editor.run(cell)
    editor.add("with gp.profile('beside'): pass\n%load_ext greenprof")
    editor.save()
    assert (SAVE in editor.report(), profiles_in(editor.page)) == (False, 2)
    editor.restart()
    editor.run_all()
    editor.save()
    editor.restart()
    editor.run_all()
    assert (SAVE in editor.report(), profiles_in(editor.page)) == (True, 2)


def test_without_a_file_a_profile_inside_another_is_listed_but_not_added(editor):
    editor.add("%%greenprofile outer --quiet\nwith gp.profile('inner'): __import__('time').sleep(0.05)")
    editor.path.unlink()
    editor.report("work.html")
    assert (profiles_in(editor.page), "All 4 results" in editor.page) == (3, True)
