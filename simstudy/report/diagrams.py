"""Path diagrams of lavaan syntax, laid out by Graphviz."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

from simstudy.core.errors import InputError, check_among
from simstudy.models.lavaan.syntax.modifiers import EXTENSIONS
from simstudy.models.lavaan.syntax.parameters import Parameter, group_suffix
from simstudy.models.lavaan.syntax.parser import parse
from simstudy.store.files import atomic

MOST_ARROWS = 300
FONT = {"fontname": "Helvetica", "fontsize": "10"}
Estimates = Mapping[str, float | None]  # by a parameter's name; None if it is only known to be free


class Diagram:
    """A path diagram, which Jupyter shows. `source` is its text in Graphviz's language."""

    def __init__(self, graph: Any) -> None:
        self._graph, self.source = graph, graph.string()

    def rendered(self, format: str) -> bytes:
        check_among("the diagram's file", "format", [format], ("svg", "pdf", "png"))
        return bytes(self._graph.draw(format=format, prog="dot"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the diagram in the format of the file's ending: .svg, .pdf or .png."""
        content = self.rendered(Path(path).suffix.removeprefix(".").lower())
        with atomic(Path(path)) as file:
            file.write(content)

    def _repr_svg_(self) -> str:
        return self.rendered("svg").decode()


def _literal(text: str) -> str:
    return text.replace("\\", "\\\\").replace("&", "&amp;")


def _stated(row: Parameter) -> str:
    """Return what the syntax says of a parameter: its value or label, in each group."""
    if row.value is not None:
        return f"{row.value:.3g}"
    shown = ("value", "label")
    parts = [
        value
        for own in row.by_group
        for field, value in own
        if field in shown and value is not None
    ]
    return row.label or " | ".join(f"{p:.3g}" if isinstance(p, float) else p for p in parts)


def _estimate(value: float) -> str:
    """Give two decimals, unless they would show it as 0."""
    if math.isnan(value):
        return "?"
    return f"{value:.1g}" if 0 < abs(value) < 0.005 else f"{value:.2f}"


class _Texts:
    """What stands on each arrow. The estimates of several groups are set side by side."""

    def __init__(self, estimates: Estimates, stated: Iterable[Parameter], fixed: Estimates) -> None:
        self.fixed = fixed
        has_groups = not any(row._replace(group="").name in estimates for row in stated)
        self.estimates: dict[str, dict[str, float | None]] = defaultdict(dict)
        for name, value in estimates.items():
            for found in re.finditer(r"\.g|$" if has_groups else "$", name):  # a group's suffix
                self.estimates[name[: found.start()]][name[found.start() :]] = value

    def of(self, row: Parameter) -> list[float | None]:
        spellings = [row, row._replace(lhs=row.rhs, rhs=row.lhs)][: 1 + (row.op == "~~")]
        found = [self.estimates.get(own._replace(group="").name, {}) for own in spellings]
        groups, own = found[0] | found[-1], group_suffix(row.group)
        return [groups[own]] if own in groups else list(groups.values())

    def text(self, row: Parameter) -> str:
        values = [_estimate(value) for value in self.of(row) if value is not None]
        return _literal(row.random or " | ".join(values) or _stated(row) or self.default(row))

    def default(self, row: Parameter) -> str:
        """Return the value that a parameter is fixed at, though the syntax does not say so."""
        value = None if self.of(row) else self.fixed.get(row._replace(group="").name)
        return "" if value is None else f"{value:.3g}"


def _source(row: Parameter) -> str:
    """Return the variable on the right. A path from whole(m) starts at m."""
    return re.sub(r"^whole\((.*)\)$", r"\1", row.term)


def _variables(rows: Iterable[Parameter]) -> list[str]:
    paths = ("=~", "~", "~~")
    return list(dict.fromkeys(n for r in rows for n in (r.lhs, _source(r) * (r.op in paths)) if n))


def _with_defaults(rows: list[Parameter], texts: _Texts) -> Iterator[Parameter]:
    """Add the variances and covariances that the model has without stating them."""
    yield from rows
    stated, names = {row.key for row in rows}, _variables(rows)
    for pair in (*zip(names, names, strict=True), *combinations(names, 2)):
        row = Parameter(pair[0], "~~", pair[1], rows[0].level, group=rows[0].group)
        if row.key not in stated and (texts.default(row) or any(x != 0 for x in texts.of(row))):
            yield row


def _draw_block(graph: Any, rows: list[Parameter], latent: set[str], texts: _Texts) -> None:
    def node(name: str) -> str:
        return f"{graph.name} {name}"

    variances = {row.lhs: texts.text(row) for row in rows if row.is_variance}
    latent = latent | {row.term for row in rows if row.lag and row.rhs in latent}
    items = {row.rhs for row in rows if row.op == "=~"}
    for name in _variables(rows):
        variance = f"\\n({variances[name]})" if variances.get(name) else ""
        shape = "ellipse" if name in latent else "box"
        graph.add_node(node(name), label=_literal(name) + variance, shape=shape, **FONT)
    for row in rows:
        if row.op not in ("=~", "~", "~~") or row.is_variance or row.value == 0:
            continue
        tail, head = (row.lhs, row.rhs) if row.op == "=~" else (_source(row), row.lhs)
        look = {"dir": "both", "style": "dashed", "constraint": "false"} if row.op == "~~" else {}
        look |= {"penwidth": "2"} if row.random else {}
        label = f" {texts.text(row)} " + "(whole) " * (_source(row) != row.term)
        if row.op == "~~" and {tail, head} <= items:  # below them, where a `label` cannot go
            look |= {"tailport": "s", "headport": "s", "xlabel": label}
        else:
            look |= {"label": label}
        graph.add_edge(node(tail), node(head), arrowsize="0.7", **look, **FONT)


def assumed_variances(syntax: str) -> dict[str, float]:
    """Return the variance that each variable of a population has unless the syntax states one."""
    rows = parse(syntax, frozenset(EXTENSIONS)).parameters
    return {
        Parameter(name, "~~", name, row.level).name: 1.0
        for row in rows
        for name in _variables([row])[: 1 if row.lag else 2]  # a lag has no variance of its own
    }


def diagram(syntax: str, estimates: Estimates, fixed: Estimates | None = None) -> Diagram:
    """Draw each level of each group. A variance stands in brackets under its variable's name.

    `fixed` has the values that defaults give, by names without a group.
    """
    import pygraphviz

    parsed = parse(syntax, frozenset(EXTENSIONS))
    texts = _Texts(estimates, parsed.parameters, fixed or {})
    blocks: dict[tuple[str, int], list[Parameter]] = defaultdict(list)
    for row in parsed.parameters:
        blocks[row.group, row.level].append(row)
    blocks = {place: list(_with_defaults(rows, texts)) for place, rows in blocks.items()}
    if sum(not row.is_variance for rows in blocks.values() for row in rows) > MOST_ARROWS:
        raise InputError(f"a diagram has at most {MOST_ARROWS} arrows. Draw a part of the model.")
    latent = {row.lhs for row in parsed.parameters if row.op == "=~"}
    latent |= {row.random for row in parsed.parameters if row.random}
    graph = pygraphviz.AGraph(directed=True, strict=False, nodesep="0.15", ranksep="0.45")
    for number, ((group, level), rows) in enumerate(blocks.items()):
        title = [f"Group {_literal(group)}"] * bool(group) + [f"Level {level}"] * (
            parsed.levels > 1
        )
        box = graph.add_subgraph(
            name=f"cluster{number}", label=", ".join(title), color="gray", **FONT
        )
        _draw_block(box, rows, latent, texts)
    return Diagram(graph)
