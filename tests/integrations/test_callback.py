"""The callbacks are optional, and check their arguments at once."""

import pickle

import pytest

import greenprof as gp
from tests.support.basics import run_python


def test_naming_the_callbacks_imports_no_framework():
    script = """
        import pydoc, rlcompleter, sys
        import greenprof as gp
        from greenprof import *
        assert rlcompleter.Completer(globals()).complete("gp.Train", 0).startswith("gp.TrainerCallback")
        pydoc.render_doc(LightningCallback)
        print({"transformers", "lightning", "pytorch_lightning"} & sys.modules.keys())
    """
    assert run_python(script) == "set()"


@pytest.mark.parametrize(("name", "package"), [("TrainerCallback", "transformers"), ("LightningCallback", "lightning")])
def test_without_its_framework_a_callback_says_what_to_install(name, package):
    script = f"""
        import sys
        sys.modules.update(transformers=None, lightning=None, pytorch_lightning=None)
        import greenprof as gp
        try:
            gp.{name}()
        except gp.GreenprofError as error:
            print(error)
    """
    assert run_python(script).endswith(f"Run: pip install {package}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TrainerCallback", "LightningCallback"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": 3}, "must be text"),
        ({"enrgy": False}, "Did you mean 'energy'"),
        ({"items": -1}, "above zero"),
        ({"autosave": "run.csv"}, "writes JSON"),
    ],
)
def test_a_wrong_argument_is_refused_before_training(name, arguments, message):
    with pytest.raises(gp.GreenprofError, match=message):
        getattr(gp, name)(**arguments)


class Tagged(gp.TrainerCallback):
    def __init__(self, tag):
        super().__init__()
        self.tag = tag


@pytest.mark.slow
def test_a_subclass_is_also_the_frameworks_callback_and_can_be_pickled():
    import transformers

    copy = pickle.loads(pickle.dumps(Tagged("mine")))
    assert isinstance(copy, Tagged) and isinstance(copy, transformers.TrainerCallback)
    assert (copy.tag, copy.run) == ("mine", None)
