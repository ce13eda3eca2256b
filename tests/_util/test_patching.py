import os

import pytest

from greenprof._util.patching import Patch
from tests.support.basics import linux_only


@pytest.fixture
def library():
    class Library:
        def work(self):
            return "done"

    return Library


def counting(owner, calls, label="ours"):
    def wrap(original, is_active):
        def work(*args):
            if is_active():
                calls.append(label)
            return original(*args)

        return work

    return Patch(owner, "work", wrap)


def wrap_as_a_stranger(library):
    below = library.work
    library.work = lambda self: below(self)
    return below


def test_a_patch_stays_until_its_last_user_leaves(library):
    original, patch = library.work, counting(library, calls := [])
    with patch:
        with patch:
            assert library().work() == "done"
        library().work()
    library().work()
    patch.undo()  # one too many
    assert calls == ["ours", "ours"] and library.work is original


def test_patches_may_end_in_any_order(library):
    original, calls = library.work, []
    first, second = counting(library, calls, "first"), counting(library, calls, "second")
    first.apply(), second.apply(), first.undo()
    library().work()
    second.undo()
    assert calls == ["second"] and library.work is original


def test_a_call_counts_once_after_somebody_wrapped_over_an_earlier_use(library):
    patch = counting(library, calls := [])
    with patch:
        wrap_as_a_stranger(library)
    theirs = library.work
    library().work()
    with patch:
        library().work()
    assert calls == ["ours"] and library.work is theirs


def test_a_wrapper_that_somebody_put_back_goes_at_the_next_use(library):
    original, patch = library.work, counting(library, [])
    with patch:
        ours = wrap_as_a_stranger(library)
    library.work = ours
    with patch:
        pass
    assert library.work is original


def test_somebody_may_take_out_their_own_wrapper_from_under_ours(library):
    original = wrap_as_a_stranger(library)
    with counting(library, []):
        library.work = original
    assert library.work is original


def test_an_inherited_function_is_inherited_again(library):
    one, calls = library(), []
    with counting(one, calls, "outer"), counting(one, calls, "inner"):
        one.work(), library().work()
    assert calls == ["inner", "outer"] and vars(one) == {}


@linux_only
def test_a_forked_child_has_no_patch(library):
    original = library.work
    with counting(library, []):
        if not (child := os.fork()):
            os._exit(library.work is not original)
        assert library.work is not original
    assert os.waitpid(child, 0)[1] == 0
