"""A mkdocs hook that fills the command reference with each command's own help."""

from typer.testing import CliRunner

from anchorlens.cli import app


def on_page_markdown(markdown: str, **_: object) -> str:
    if "<!-- commands -->" not in markdown:
        return markdown
    sections = []
    for command in app.registered_commands:
        name = command.callback.__name__
        usage = CliRunner().invoke(app, [name, "--help"], prog_name="anchorlens", terminal_width=96).output
        sections.append(f"## {name}\n\n```text\n{usage}```\n")
    return markdown.replace("<!-- commands -->", "\n".join(sections))
