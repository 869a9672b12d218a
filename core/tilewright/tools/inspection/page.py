"""A profile as one HTML page, with no script and nothing to fetch. Names come from users' files, so all are escaped."""

from collections.abc import Sequence
from html import escape

from tilewright.tools.inspection import tables
from tilewright.tools.inspection.compare import Entrant
from tilewright.tools.inspection.profile import Profile
from tilewright.tools.inspection.roofline import colours, roofline

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif }
body { max-width: 110em; margin: 2em auto; padding: 0 1.5em }
h1 { font-size: 1.5em; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin-top: 2em }
p { max-width: 68em; opacity: .75 }
svg { width: 100%; max-width: 960px }
table { border-collapse: collapse }
th, td { padding: .25em .6em; text-align: left; vertical-align: top; border-bottom: 1px solid #8883 }
thead th { position: sticky; top: 0; background: Canvas; white-space: nowrap }
.figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
td:first-child { white-space: nowrap }
.nodes { overflow-wrap: anywhere; min-width: 20em }
.bar { min-width: 6em }
.bar div { height: 1em; margin-top: .2em; min-width: 1px }
tbody tr { scroll-margin-top: 6em }
tbody tr:hover { background: #8882 }
tbody tr:target { background: #fc04 }
</style>"""


def page(title: str, summary: Sequence[tuple[str, str]], profile: Profile, entrants: Sequence[Entrant]) -> str:
    assert profile.peaks is not None
    parts = [_HEAD, f"<title>{escape(title)}: tilewright profile</title>", f"<h1>{escape(title)}</h1>", "<table>"]
    parts += [*(f"<tr><th>{escape(key)}</th><td>{escape(text)}</td></tr>" for key, text in summary), "</table>"]
    if entrants:
        parts += ["<h2>Against other engines</h2>", _table(tables.race_table(entrants))]
    colour = colours(profile)
    parts += [
        "<h2>Roofline</h2>",
        roofline(profile, profile.peaks),
        "<p>A point is a kernel, and its area is its time. Point at one for its nodes, or click it for its row. "
        "A kernel that only moves data has no point.</p>",
        f"<p>{escape(' '.join(tables.NOTES))}</p>",
        "<h2>By template</h2>",
        _table(tables.templates_table(profile), [(cost.ms, colour[name]) for name, _, cost in profile.by_template()]),
        "<h2>Kernels, in the order of a run</h2>",
        _table(tables.kernels_table(profile), [(row.cost.ms, colour[row.family]) for row in profile.rows], "k"),
    ]
    return "\n".join([*parts, "</html>", ""])


def _table(table: tables.Table, bars: Sequence[tuple[float, str]] = (), prefix: str = "") -> str:
    """`bars` has a length and a colour for each of the first rows. With a `prefix`, the rows can be linked to."""
    kinds = ["figure" if name in table.figures else "nodes" if name == "nodes" else "text" for name in table.headings]
    longest = max((length for length, _ in bars), default=0) or 1
    drawn = [f'<div style="width: {length / longest:.1%}; background: {colour}"></div>' for length, colour in bars]

    def line(tag: str, texts: Sequence[str], bar: str = "", name: str = "") -> str:
        cells = [f'<{tag} class="{kind}">{escape(text)}</{tag}>' for kind, text in zip(kinds, texts, strict=True)]
        if bars:
            cells.insert(table.headings.index("time") + 1, f'<{tag} class="bar">{bar}</{tag}>')
        return f"<tr{name}>{''.join(cells)}</tr>"

    body = [
        line("td", row, drawn[n] if n < len(drawn) else "", f' id="{prefix}{n}"' if prefix else "")
        for n, row in enumerate(table.rows)
    ]
    return "\n".join([f"<table><thead>{line('th', table.headings)}</thead><tbody>", *body, "</tbody></table>"])
