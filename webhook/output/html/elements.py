"""HTML element builders that escape all text that is not `Markup`."""

from collections.abc import Iterable, Sequence
from html import escape

from webhook.formatting import escape_control_characters


class Markup(str):
    """A string that is already HTML. `render_element` escapes every other string."""


def render_element(tag_name: str, *children: str, css_class: str = "", **attributes: int) -> Markup:
    """Render an element with escaped `children`. `css_class` and `attributes` are not escaped, and omitted if falsy."""
    content = "".join(
        child if isinstance(child, Markup) else escape(escape_control_characters(child)) for child in children
    )
    attribute_text = "".join(f' {key}="{value}"' for key, value in {"class": css_class, **attributes}.items() if value)
    return Markup(f"<{tag_name}{attribute_text}>{content}</{tag_name}>")


def render_details(summary: Iterable[str], *content: str) -> Markup:
    return render_element("details", render_element("summary", *summary), *content)


def render_collapsible_table(header: Markup, rows: Sequence[Markup], max_visible_rows: int, css_class: str) -> Markup:
    """Render a horizontally scrollable table, with the rows after `max_visible_rows` in a collapsed `<details>`."""

    def render_table(table_rows: Sequence[Markup]) -> Markup:
        table = render_element("table", header, render_element("tbody", *table_rows), css_class=css_class)
        return render_element("div", table, css_class="scrollable")

    children = [render_table(rows[:max_visible_rows])]
    if collapsed_rows := rows[max_visible_rows:]:
        children.append(render_details([f"{len(collapsed_rows):,} more"], render_table(collapsed_rows)))
    return render_element("div", *children)
