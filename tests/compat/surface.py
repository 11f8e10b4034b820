"""The public functions, classes, members and flags, as JSON values. `samples/` holds what each release added."""

import argparse
import importlib
import inspect
import runpy
from unittest import mock

import raysample as rs
from raysample.cli.main import main
from raysample.train.handle import RunHandle
from raysample.train.shard import Shard
from tests.helpers import ROOT

JOBS = ["train_lm", "train_images", "train_rnn_lm", "chaos", "pretrain", "train_vision"]


def public_objects():
    """By import path, or by the manual's name for what a public function returns."""
    found = {}
    for path in ("raysample", "raysample.files", "raysample.samplers"):
        module = importlib.import_module(path)
        found |= {f"{path}.{name}": getattr(module, name) for name in module.__all__}
    plan = rs.Plan(range(4), 2)
    loader = rs.Loader(plan, resume=False)
    returned = {"reduction": loader.reduce(abs), "step": loader.step, "batch": plan.batch(0), "sampler": plan.sampler()}
    return found | {name: type(value) for name, value in returned.items()} | {"shard": Shard, "run": RunHandle}


def parameters(function):
    """[name, kind] for each, and the repr of its default if it has one."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [_shown(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def signatures():
    """The parameters of everything that can be called, and None for attributes."""
    found = {}
    for path, value in public_objects().items():
        if "." in path:
            found[path] = parameters(value)
        if isinstance(value, type):
            found |= {f"{path}.{name}": member for name, member in _members(value).items()}
    return found


def flags():
    """For each command and job, the default and the number of values of each flag and argument."""
    found = {}
    for name, command in main.commands.items():
        options = [option.to_info_dict() for option in command.params]
        found[f"raysample {name}"] = {
            flag: [_shown(option["default"]), 0 if option.get("is_flag") else option["nargs"]]
            for option in options
            for flag in option["opts"]
        }
    for job in JOBS:
        actions = _parser_of(job)._actions
        found[f"jobs/{job}.py"] = {
            flag: [_shown(action.default), action.nargs] for action in actions for flag in action.option_strings
        }
    return found


def _members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("raysample")]
    names = {name for base in own for name in vars(base) if not name.startswith("_") or name in ("__len__", "__iter__")}
    names |= {name for base in own for name in inspect.get_annotations(base)}
    members = {name: getattr(kind, name, None) for name in sorted(names) if name[0] != "_" or name.startswith("__")}
    return {name: parameters(member) if inspect.isroutine(member) else None for name, member in members.items()}


def _shown(default):
    return default.__name__ if callable(default) else repr(default).replace(str(ROOT.home()), "~")


def _parser_of(job):
    """The jobs build their parsers on the way to running, so each is stopped when it comes to parse."""
    job_main = runpy.run_path(str(ROOT / "jobs" / f"{job}.py"))["main"]
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            job_main()
        except SystemExit:
            return parse.call_args.args[0]
    raise AssertionError(f"jobs/{job}.py did not parse its arguments")
