"""The `podwright completion` command."""

import click
from click.shell_completion import BashComplete, FishComplete, ShellComplete, ZshComplete

_COMPLETION_CLASSES: dict[str, type[ShellComplete]] = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command("completion")
@click.argument("shell", metavar="SHELL", type=click.Choice(tuple(_COMPLETION_CLASSES)))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the completion script for a shell.

    SHELL is bash, zsh or fish. To load the script in every new shell, add its line to the shell's startup file:

    \b
      ~/.bashrc                    source <(podwright completion bash)
      ~/.zshrc, after compinit     source <(podwright completion zsh)
      ~/.config/fish/config.fish   podwright completion fish | source
    """
    # The script runs `podwright` with this variable set, and click then prints the candidates.
    completion = _COMPLETION_CLASSES[shell](context.find_root().command, {}, "podwright", "_PODWRIGHT_COMPLETE")
    click.echo(completion.source(), nl=False)
