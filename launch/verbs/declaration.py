"""How a verb is declared, once, for both Python and the command line.

    @verb
    @with_settings
    def inspect(asked: Asked, /, data: Data, *, limit: Annotated[int | None, Option("Read so many.", "N")] = None): ...

Each parameter carries an `Option` with its help. On the command line, positional parameters become arguments and
keyword-only ones become options. Callers do not see `asked`: `with_settings` fills it from their other arguments.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, Concatenate, ForwardRef, NamedTuple, ParamSpec, TypeVar, get_args, get_origin

from untaught.data_pipeline.base.errors import UserError
from untaught.launch.base.command_start import starting_command
from untaught.launch.base.errors import without_traceback_in_notebooks
from untaught.launch.base.python_objects import takes_python_objects

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The settings that the user asked for, nested as in config.yaml: the options, the `config` file and `set` together.
Asked = dict[str, Any]

_SOURCES = ("data", "labelled", "train", "test", "val", "against")

ARGS_HEADING = "\n\nArgs:"
RETURNS_HEADING = "\n\nReturns:"


class Option(NamedTuple):
    """What a parameter's type does not say."""

    help: str
    metavar: str = ""  # stands for the value in --help; a flag has none
    panel: str | None = None  # the heading in --help
    in_python: str = ""  # more help, for the docstring alone
    repeatable: bool = False  # whether the command line takes several values
    required_in_shell: bool = False  # although Python has a default
    is_setting: bool = True  # if not, it stays out of `asked`, and the verb's body uses it
    setting: str | None = None  # its key in `asked`, where that is not the parameter's name
    implies: Mapping[str, Any] | None = None  # settings that come with it
    spelling: str | None = None  # its option on the command line, where an argument has that name in Python


class Declared(NamedTuple):
    """One parameter of a verb, with its annotation taken apart."""

    parameter: inspect.Parameter  # annotated with its plain type
    option: Option


def verb(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function public. It then takes Python objects for names, and its docstring lists its parameters."""
    with_objects = takes_python_objects(function)

    @wraps(function)
    def public(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with starting_command(), without_traceback_in_notebooks():
            return with_objects(*args, **kwargs)

    declared = _declared_in(inspect.signature(function))
    public.__doc__ = _full_docstring(inspect.getdoc(function) or "", declared)
    # Otherwise `help` would print every `Option` inside the signature.
    _show_parameters(public, [parameter for parameter, _ in declared])
    return public


def with_settings(function: Callable[Concatenate[Asked, Arguments], Result]) -> Callable[Arguments, Result]:
    """Passes the settings among a call's arguments to the function, as its first argument."""
    _, *callers_parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature(callers_parameters)
    options = {parameter.name: option for parameter, option in _declared_in(signature)}

    @wraps(function)
    def gathering(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = signature.bind(*args, **kwargs)
        asked = _gather_settings(command_name(function), call.arguments, options)
        _move_cutting_to_sources(asked, call.arguments)
        return function(asked, *call.args, **call.kwargs)

    _show_parameters(gathering, callers_parameters)
    return gathering


def parameters_of(public_verb: Callable[..., Any]) -> list[Declared]:
    """The parameters of a function that `verb` has decorated, in order."""
    function = public_verb.__wrapped__  # type: ignore[attr-defined]
    return _declared_in(inspect.signature(function))


def command_name(function: Callable[..., Any]) -> str:
    """How the command line spells a verb."""
    return function.__name__.replace("_", "-")


def _declared_in(signature: inspect.Signature) -> list[Declared]:
    declared = []
    for parameter in signature.parameters.values():
        assert get_origin(parameter.annotation) is Annotated, f"{parameter.name} has no Option"
        plain_type, option = get_args(parameter.annotation)
        if isinstance(plain_type, ForwardRef):
            plain_type = plain_type.__forward_arg__
        declared.append(Declared(parameter.replace(annotation=plain_type), option))
    return declared


def _show_parameters(wrapper: Callable[..., Any], parameters: list[inspect.Parameter]) -> None:
    """Sets what `inspect.signature`, and so `help` and a notebook's completion, report."""
    signature = inspect.signature(wrapper).replace(parameters=parameters)
    wrapper.__signature__ = signature  # type: ignore[attr-defined]


def _full_docstring(written: str, declared: list[Declared]) -> str:
    """Puts a section on the parameters between the description and the section on the result."""
    if not declared:
        return written
    lines = [ARGS_HEADING]
    for parameter, option in declared:
        lines.append(f"    {parameter.name}: {option.help}")
        if option.in_python:
            lines.append(f"        {option.in_python}")
    description, heading, rest = written.partition(RETURNS_HEADING)
    return description + "\n".join(lines) + heading + rest


def _gather_settings(command: str, arguments: Mapping[str, Any], options: Mapping[str, Option]) -> Asked:
    from untaught.launch.settings.overrides import gather_overrides

    given: dict[str, Any] = {}
    for name, value in arguments.items():
        option = options[name]
        if option.is_setting and value is not None:
            given[option.setting or name] = value
            given.update(option.implies or {})

    # A verb without `set` can be given nothing but its own options.
    if "set" in options:
        from untaught.launch.commands.evaluate.registry import protocol_uses
        from untaught.launch.settings.settings_by_verb import USES, refuse_unused

        if "protocol" in given:  # each protocol of `evaluate` uses other settings
            command = f"{command} {given['protocol']}"
        # A config file may describe a whole run, whichever verb reads it.
        without_file = {key: value for key, value in given.items() if key != "config"}
        refuse_unused(command, gather_overrides(without_file), USES | protocol_uses())
    return gather_overrides(given)


def _move_cutting_to_sources(asked: Asked, arguments: dict[str, Any]) -> None:
    """`--tile 224` becomes `@tile=224` after each source's path, and so goes wherever that source goes."""
    from untaught.launch.settings.overrides import CUTTING

    cutting = {key: value for key in CUTTING if (value := asked.pop(key, None)) is not None}
    if not cutting:
        return
    from untaught.data_pipeline.sources.discovery import with_cutting

    sources = [(values, key) for values in (asked, arguments) for key in _SOURCES if values.get(key)]
    if not sources:
        raise UserError(f"--{next(iter(cutting)).replace('_', '-')} says how to cut the data, and none is given.")
    for values, key in sources:
        values[key] = with_cutting(values[key], cutting)
