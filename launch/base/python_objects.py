"""Lets a verb take Python objects where the command line takes names and paths.

A run's settings are text, since they are saved and sent to workers. So each object becomes a name before the verb
runs, and the name holds until the verb returns.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from inspect import signature
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def takes_python_objects(verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wraps a verb, which then sees only names and paths. `argument_names.py` says which objects are taken where."""

    @wraps(verb)
    def with_names(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # These import PyTorch, which `--help` must not wait for.
        import torch

        from untaught.launch.base.argument_names import ArgumentNamer

        call = signature(verb).bind(*args, **kwargs)
        given = set(call.arguments)
        call.apply_defaults()
        # A verb may train, even where its caller has switched gradients off.
        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as until_the_verb_returns:
            namer = ArgumentNamer(verb.__name__, call.arguments, until_the_verb_returns)
            for key, value in namer.named_arguments().items():
                if key in given or value is not call.arguments[key]:
                    call.arguments[key] = value
                else:  # The verb tells what the user asked for from its own defaults.
                    del call.arguments[key]
            return verb(*call.args, **call.kwargs)

    return with_names
