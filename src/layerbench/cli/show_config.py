"""`layerbench run --help`, `--cfg` and `--info`, printed by Hydra."""

import argparse

from hydra._internal.hydra import Hydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from layerbench.harness.case import override_text
from layerbench.harness.compose import Composer, first_line
from layerbench.harness.errors import UsageError
from layerbench.harness.expand import expand, with_defaults


def show_config(options: argparse.Namespace) -> None:
    composer = Composer(options.config_dir)
    axes = [composer.parse(text) for text in options.overrides]
    if not options.help:
        axes = with_defaults(composer, axes)
    if any(len(axis.values) > 1 for axis in axes):
        raise UsageError("Hydra prints one job's config. Give each key one value, or list a sweep with --dry-run.")
    overrides = [f"{axis.prefix}{axis.key}={override_text(axis.values[0])}" for axis in axes]
    try:
        config = composer.compose(overrides)
    except UsageError:
        # Its message for a mistyped key is the better one.
        expand(options.overrides, options.config_dir)
        raise
    hydra = Hydra("layerbench", composer.loader)
    try:
        if options.help:
            keys = OmegaConf.masked_copy(config, [str(key) for key in config if key not in ("hydra", "sweep")])
            text = config.hydra.help.template.replace("$CONFIG", OmegaConf.to_yaml(keys))
            for group in ("impl", "sweep"):
                text = text.replace(f"${group.upper()}S", ", ".join(composer.options(group)))
            print(text.rstrip())
        elif options.cfg:
            hydra.show_cfg("run", overrides, options.cfg, options.package, options.resolve)
        else:
            hydra.show_info(options.info, "run", overrides)
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(f"{first_line(error)}. See layerbench run --help.") from None
