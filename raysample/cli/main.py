"""The commands and their options. Each imports what it needs only when it runs, so that --help answers at once."""

import re
import shlex
import signal
from importlib import import_module, resources
from typing import Any

import click

from raysample._checks import suggestion

_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_key_option = click.option("--key", help="Which of the trainer's datasets. By default the only plan, or else 'train'.")
_address_option = click.option(
    "--address",
    envvar="RAY_ADDRESS",
    default="auto",
    help="The cluster, as HOST:PORT or ray://HOST:PORT. By default RAY_ADDRESS, or else this machine's.",
)
_timeout_option = click.option("--timeout", default=20.0, show_default=True, help="Seconds to wait for the run.")
_TYPED = "raysample.arguments"


def _steps(_: click.Context, option: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    match = re.fullmatch(r"(?:(\d{1,18}):)?(\d{1,18})", re.sub("[_ ]", "", text))
    if not match or not (steps := range(int(match[1] or 0), int(match[2]))):
        raise click.BadParameter(
            f"expected a range such as 1000:1200, which ends before its second number, not {text!r}"
        )
    if not match[1] and option.name == "skip":
        raise click.BadParameter(f"give both ends: {steps.stop}:{steps.stop + 1} is that one step")
    return steps


def _as_job() -> str:
    """The command that was typed, without its address: a job finds its own cluster."""
    typed, kept = iter(click.get_current_context().meta[_TYPED]), ["raysample"]
    for word in typed:
        if word == "--address":
            next(typed, None)
        elif not word.startswith("--address="):
            kept.append(word)
    return shlex.join(kept)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """A refusal or Ctrl-C gives the user a message, not a traceback."""
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Another one must not interrupt the clean-up in Python.
            click.echo("\nInterrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except (ValueError, RuntimeError, OSError) as error:
            from raysample.storage.location import shown

            raise click.ClickException("\n".join(map(shown, str(error).split("\n")))) from error

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}{suggestion(args[0], self.commands)}.")
        ctx.meta[_TYPED] = list(args)
        return super().resolve_command(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="raysample")
def main() -> None:
    """Deterministic sampling for Ray Train: step N holds the same batch, whatever happens to the cluster."""


@main.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def train(arguments: tuple[str, ...]) -> None:
    """Train a small language model on a mix of text sources."""
    if {"-h", "--help"} & set(arguments):
        # The job imports torch and Ray, which takes seconds. A test keeps this copy of its help equal to its own.
        click.echo((resources.files(__package__) / "train_help.txt").read_text("utf-8"), nl=False)
        return
    import_module("raysample.cli.train_lm").main(list(arguments), "raysample train")


@main.command()
@click.argument("target")
@click.option("--step", type=click.IntRange(0), help="Show this step's rows, their ranks and their content.")
@click.option("--row", metavar="[SOURCE:]ROW", help="Find the steps that hold this row.")
@click.option("--diff", metavar="OTHER", help="Find the first step at which another run or plan differs.")
@click.option("--report", metavar="FILE.html", help="Write a self-contained page with charts.")
@click.option("--steps", callback=_steps, metavar="[A:]B", help="The steps to go through. By default, the whole run.")
@click.option("--plan", metavar="PLAN", help="The run's plan: a plan file, or FILE.py:NAME, which is run.")
@click.option("--diff-plan", metavar="PLAN", help="The other run's plan, if that is another.")
@click.option("--world-size", type=click.IntRange(1, 2**16), help="Shard --step over this many ranks.")
@click.option("--full", is_flag=True, help="Do not shorten lists or the rows' content.")
@_key_option
@_json_option
def inspect(as_json: bool, full: bool, **options: Any) -> None:
    """Look into a plan, a checkpoint or a run's folder.

    It needs no cluster. With no option, it shows what the plan draws from each source, and how it changes.

    \b
      raysample inspect plan.yaml --steps 50000 --report plan.html
      raysample inspect ~/ray_results/train_lm --step 312
      raysample inspect ~/ray_results/train_lm --row code:17
      raysample inspect runs/monday --diff runs/tuesday
      raysample inspect runs/monday --step 312 --plan train.py:make_plan
    """
    if len(asked := [f"--{name}" for name in ("step", "row", "diff", "report") if options[name] is not None]) > 1:
        raise click.UsageError(f"{' and '.join(asked)} are separate questions: ask one at a time")
    for option, question in (("world_size", "step"), ("diff_plan", "diff")):
        if options[option] is not None and options[question] is None:
            raise click.UsageError(f"--{option.replace('_', '-')} goes with --{question}: give that, or leave it out")
    if options["steps"] and options["step"] is not None:
        raise click.UsageError("--step shows one step, so leave --steps out")
    from raysample.cli import display
    from raysample.cli.inspect import command

    display.show(command.inspect(**options), as_json=as_json, full=full)


@main.command()
@click.argument("name", required=False)
@_key_option
@_address_option
@_timeout_option
@_json_option
def status(name: str | None, as_json: bool, **options: Any) -> None:
    """List the cluster's live runs, or show one's progress, shares and wait for data.

    \b
      raysample status
      raysample status train_lm
    """
    if name is None and options["key"] is not None:
        raise click.UsageError("--key picks a dataset of one run: give that run's name, or leave --key out")
    from raysample.cli import display, live

    display.show(live.status(name, command=_as_job(), **options), as_json=as_json)


@main.command()
@click.argument("name")
@click.option("--weight", "weights", multiple=True, metavar="SOURCE=W", help="Set the mix. Name every source.")
@click.option("--batch", type=float, metavar="SIZE", help="Set the size of the global batch.")
@click.option("--skip", callback=_steps, metavar="A:B", help="Leave out the steps from A up to, but not including, B.")
@click.option("--exclude", multiple=True, metavar="[SOURCE:]ROWS", help="Leave out these rows, as in code:17,204.")
@click.option("--release", is_flag=True, help="Give the weights and the batch back to the loop and the schedule.")
@click.option("--at", type=click.IntRange(0), metavar="STEP", help="Hold from this step, not as soon as possible.")
@_key_option
@_address_option
@_timeout_option
@_json_option
def steer(as_json: bool, **options: Any) -> None:
    """Change a live run's weights or batch, skip steps, or exclude rows.

    Prints the step from which the change holds. It stays at that step through crashes and rollbacks.

    \b
      raysample steer train_lm --weight code=1 --weight help=3
      raysample steer train_lm --skip 1000:1200
      raysample steer train_lm --exclude code:17,204
    """
    if sum(bool(options[name]) for name in ("weights", "skip", "exclude", "release")) != (options["batch"] is None):
        raise click.UsageError("make one change at a time, with --weight, --batch, --skip, --exclude or --release")
    if options["skip"] and options["at"] is not None:
        raise click.UsageError("--skip names its own steps, so leave --at out")
    from raysample.cli import display, live

    display.show(live.steer(command=_as_job(), **options), as_json=as_json)
