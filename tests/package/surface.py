"""Describe the public surface of whichever sparkgap is first on the path, through its public names alone.

To pin a release, put its source first:

    PYTHONPATH=release/src python tests/package/surface.py > tests/package/released_surface.json
"""

import argparse
import inspect
import json
import os
import subprocess
import sys
import typing
from importlib import import_module
from pathlib import Path
from unittest import mock

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

STAND_INS = Path(__file__).parents[1] / "stand_ins"
FAMILIES = {"hpu": "HPU", "torch_tpu": "TorchTPU"}
"""The devices whose strategies can be made only beside a stand-in, and the word in their names."""
TWINS = {"sparkgap.standalone": "sparkgap", "sparkgap.standalone.fabric": "sparkgap.fabric"}
"""The first of each pair has the surface of the second, on Lightning's other distribution."""
PACKAGES = {
    "sparkgap": {"pytorch": "lightning.pytorch", "fabric": "lightning.fabric"},
    "sparkgap.standalone": {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"},
}


def describe(pinning):
    """Each section maps a subject to a list of strings. A pin leaves out what classes merely inherit from Lightning."""
    environment = dict(os.environ, TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="none", PJRT_DEVICE="CPU")
    surface = {}
    for device in ("xla", *FAMILIES):  # A process can load only one device.
        folders = [os.environ.get("PYTHONPATH"), *([STAND_INS / f"for_{device}", STAND_INS] * (device in FAMILIES))]
        folders.append(STAND_INS.parent)  # Its sitecustomize.py shortens the start.
        environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
        command = [sys.executable, __file__, device, *["pinning"] * pinning]
        for section, entries in json.loads(subprocess.check_output(command, env=environment)).items():
            surface.setdefault(section, {}).update(entries)
    return surface


def parameters(function):
    """As they are written in a `def`, without annotations."""
    signature = inspect.signature(function)
    written = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        text = str(each.replace(annotation=each.empty))
        if callable(each.default) and each.default is not each.empty:  # Its repr has an address.
            text = f"{each.name}={each.default.__name__}"
        written.append(f"{text}/" if each.kind is each.POSITIONAL_ONLY else text)
    return written


def _members(name, cls, pinning):
    owners = [base for base in cls.__mro__ if not pinning or base.__module__.startswith("sparkgap.")]
    members = sorted({key for base in owners for key in vars(base) if not key.startswith("_") or key == "__call__"})
    yield f"{name} members", members
    for key in members:
        if inspect.isroutine(member := getattr(cls, key)) and not inspect.isbuiltin(member):
            yield f"{name}.{key}()", parameters(member)
    properties = {key: inspect.getattr_static(cls, key) for key in members}
    yield f"{name} writable", [key for key, value in properties.items() if getattr(value, "fset", True)]


def _namespace(name, device, pinning):
    module, packages = import_module(name), PACKAGES["sparkgap.standalone" if name in TWINS else "sparkgap"]
    if device == "xla":
        yield "exports", sorted(module.__all__)
    for key in sorted(module.__all__):
        value = getattr(module, key)
        family = next((each for each, word in FAMILIES.items() if word in key), "xla")
        if family != device:
            continue
        yield f"{key}()", parameters(value)
        if not inspect.isclass(value):
            continue
        bases = [
            f"{short}.{base.__name__}"
            for base in value.__mro__
            for short, package in packages.items()
            if base.__module__.startswith(f"{package}.") and not base.__name__.startswith("_")
        ]
        yield f"{key} bases", bases
        instance = value(list, 0) if key == "PadToBuckets" else value()
        yield from _of_instance(key, instance, pinning)
    if device == "xla":
        front = import_module(packages["fabric" if "fabric" in name else "pytorch"])
        yield from _registered(front)


def _of_instance(name, instance, pinning):
    """An attribute may become a property, so both count as members."""
    entries = dict(_members(name, type(instance), pinning))
    attributes = {key for key in vars(instance) if not key.startswith("_")}
    entries[f"{name} members"] = sorted({*entries[f"{name} members"], *attributes})
    writable = {*entries[f"{name} writable"], *attributes}
    if pinning:  # Nobody assigns to a method.
        writable = {key for key in writable if key in attributes or hasattr(getattr(type(instance), key), "fset")}
    entries[f"{name} writable"] = sorted(writable)
    return entries.items()


def _registered(front):
    for kind, module in (("accelerator", front.accelerators), ("strategy", front.strategies)):
        registry = getattr(module, f"{kind.upper()}_REGISTRY", None) or getattr(module, f"{kind.title()}Registry")
        for name, entry in sorted(registry.items()):
            if entry[kind].__module__.startswith("sparkgap."):
                arguments = [f"{key}={value!r}" for key, value in entry["init_params"].items()]
                yield f"{kind}={name!r}", [entry[kind].__name__, *arguments]


def _results(pinning):
    import sparkgap.fabric

    step = sparkgap.fabric.replay(lambda: None)
    yield from _of_instance("replay(step)", step, pinning)
    report = type(step.report())
    hints = typing.get_type_hints(report)
    parts = [typing.get_args(hints[name])[0] for name in ("fallbacks", "compile_events")]
    for cls in (report, *parts, typing.get_type_hints(sparkgap.preflight)["return"]):
        fields = parameters(cls)
        yield f"{cls.__name__}()", fields
        values = {text: None for text in fields if "=" not in text}
        yield from _of_instance(cls.__name__, cls(**values), pinning)
        if hasattr(cls, "to_json"):
            yield f"{cls.__name__} JSON keys", list(json.loads(cls(**values).to_json()))


def _commands():
    from sparkgap.cli import main

    parsers = []

    def intercept(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with mock.patch.object(argparse.ArgumentParser, "parse_args", intercept):
        try:
            main([])
        except SystemExit:
            yield from _arguments("sparkgap", parsers[0])


def _arguments(command, parser):
    positional = [action for action in parser._actions if not action.option_strings]
    yield f"{command} ()", [action.dest + f"={action.default}" * (action.nargs == "?") for action in positional]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield f"{command} commands", sorted(action.choices)
            for name, inner in action.choices.items():
                yield from _arguments(f"{command} {name}", inner)
        elif not isinstance(action, argparse._HelpAction):
            facts = [type(action).__name__.strip("_"), f"nargs={action.nargs}", f"default={action.default}"]
            facts += [f"required={action.required}", *(f"choice {each}" for each in action.choices or ())]
            for name in action.option_strings or [action.dest]:
                yield f"{command} {name}", facts


def _project():
    import sparkgap

    project = tomllib.loads((Path(sparkgap.__file__).parents[2] / "pyproject.toml").read_text())["project"]
    return {"extras": sorted(project["optional-dependencies"]), "scripts": sorted(project["scripts"])}


def _describe_here(device, pinning):
    import sparkgap

    sparkgap.register()
    surface = {name: dict(_namespace(name, device, pinning)) for name in (*TWINS.values(), *TWINS)}
    if device == "xla":
        surface |= {"results": dict(_results(pinning)), "commands": dict(_commands()), "project": _project()}
    return surface


def _pin():
    surface = describe(pinning=True)
    for twin, original in TWINS.items():
        assert surface.pop(twin) == surface[original], f"{twin} differs from {original}"
    sections = [
        f' "{section}": {{\n'
        + ",\n".join(
            f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items() if value or key.endswith("()")
        )
        + "\n }"
        for section, entries in surface.items()
    ]
    return "{\n" + ",\n".join(sections) + "\n}"


if __name__ == "__main__":
    print(json.dumps(_describe_here(sys.argv[1], "pinning" in sys.argv)) if sys.argv[1:] else _pin())
