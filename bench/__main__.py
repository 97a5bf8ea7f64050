import importlib
import os
import platform
import sys
import sysconfig
from pathlib import Path

import click

from bench import chart
from webhook.errors import PodwrightError

PARTS = (
    "reviews",
    "creates",
    "rules",
    "scale",
    "soak",
    "commands",
    "unlabelled",
    "spread_comparison",
    "merge_comparison",
    "command_scaling",
    "displaced",
    "leader",
    "upkeep",
    "rebalancing_simulation",
    "move_interruptions",
    "evacuation",
    "upgrade",
)
_CHARTS = {
    "reviews": ("performance.svg", chart.render_review_chart),
    "rebalancing_simulation": ("month.svg", chart.render_rebalancing_chart),
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "--charts",
    "chart_directory",
    type=click.Path(path_type=Path),
    help="Write performance.svg and month.svg to this directory.",
)
def main(parts: tuple[str, ...], chart_directory: Path | None) -> None:
    """Run the benchmarks named in PARTS, or all of them by default."""
    if sys.platform != "linux":
        raise click.ClickException("the benchmarks read /proc, so they require Linux")
    optimizations = "with" if "--enable-optimizations" in sysconfig.get_config_var("CONFIG_ARGS") else "without"
    cpus = f"{os.cpu_count()} {platform.machine()} CPUs"
    print(f"{cpus}, Python {platform.python_version()} built {optimizations} optimizations")
    for part in parts or PARTS:
        try:
            results = importlib.import_module(f"bench.{part}").run()
        except PodwrightError as error:
            raise click.ClickException(str(error)) from None
        if chart_directory and part in _CHARTS:
            filename, render_chart = _CHARTS[part]
            (chart_directory / filename).write_text(render_chart(results))


main()
