"""Renders the documentation's benchmark charts as SVG."""

from collections.abc import Mapping

from bench.targets import PODWRIGHT
from tests.support.scenarios.rebalancing_simulation import SimulationResult

_WIDTH, _LEFT_MARGIN, _MAX_BAR_WIDTH, _ROW_HEIGHT, _CELL_WIDTH = 640, 100, 440, 22, 30
_REVIEW_LEFT_MARGIN = 120


def render_review_chart(microseconds: Mapping[str, Mapping[str, float]]) -> str:
    """Render a group of bars for each review size, with one bar for each benchmark target."""
    elements, y = [], 0
    for size, cpu_times in microseconds.items():
        y += _ROW_HEIGHT + 8
        elements.append(f'<text x="12" y="{y}" font-weight="bold">CPU per {size} review</text>')
        for target, cpu_time in sorted(cpu_times.items(), key=lambda item: item[1]):
            y += _ROW_HEIGHT
            bar_width = round(_MAX_BAR_WIDTH * cpu_time / max(cpu_times.values()))
            elements += [
                f'<text x="{_REVIEW_LEFT_MARGIN - 8}" y="{y}" text-anchor="end">{target}</text>',
                f'<rect x="{_REVIEW_LEFT_MARGIN}" y="{y - 13}" width="{bar_width}" height="16" '
                f'fill="{"#1f6feb" if target == PODWRIGHT else "#9aa4b1"}"/>',
                f'<text x="{_REVIEW_LEFT_MARGIN + bar_width + 6}" y="{y}">{cpu_time:,.0f} µs</text>',
            ]
    return _render_svg(elements, y + 16)


def render_rebalancing_chart(results: Mapping[str, Mapping[str, SimulationResult]]) -> str:
    """Render a grid for each cluster layout, with a row for each action and a column for each checkpoint."""
    first_result = next(iter(next(iter(results.values())).values()))
    elements = []
    for column, checkpoint in enumerate(first_result.skewed_counts):
        x = _LEFT_MARGIN + _CELL_WIDTH * column + 18
        elements.append(f'<text transform="translate({x} 104) rotate(-50)" font-size="11">{checkpoint}</text>')
    y = 100
    for layout, results_by_action in results.items():
        y += _ROW_HEIGHT + 8
        elements.append(f'<text x="12" y="{y}" font-weight="bold">Skewed Deployments of 20: {layout}</text>')
        for action, result in results_by_action.items():
            y += _ROW_HEIGHT
            elements.append(f'<text x="{_LEFT_MARGIN - 8}" y="{y}" text-anchor="end">{action}</text>')
            for column, count in enumerate(result.skewed_counts.values()):
                x = _LEFT_MARGIN + _CELL_WIDTH * column
                fill = f'fill="#d1242f" opacity="{0.15 + count / 28:.2f}"' if count else 'fill="#dafbe1"'
                elements += [
                    f'<rect x="{x}" y="{y - 15}" width="{_CELL_WIDTH - 2}" height="{_ROW_HEIGHT - 2}" {fill}/>',
                    f'<text x="{x + _CELL_WIDTH // 2 - 1}" y="{y}" text-anchor="middle">{count}</text>',
                ]
    return _render_svg(elements, y + 16)


def _render_svg(elements: list[str], height: int) -> str:
    font_attributes = 'font-family="sans-serif" font-size="13"'
    svg_start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" {font_attributes}>'
    return "\n".join([svg_start_tag, '<rect width="100%" height="100%" fill="white"/>', *elements, "</svg>\n"])
