"""Give each group its own rows, and tie parameters across groups."""

from collections.abc import Collection

from simstudy.core import InputError, suggest
from simstudy.models.lavaan.syntax.parameters import Parameter, Syntax, merge
from simstudy.models.lavaan.syntax.references import hidden_label, spellings, squeezed

EQUAL = (
    *("loadings", "intercepts", "means", "regressions", "residuals", "residual_covariances"),
    *("lv_variances", "lv_covariances", "thresholds"),
)


def in_groups(syntax: Syntax, labels: tuple[str, ...]) -> list[tuple[Parameter, ...]]:
    """Return the stated rows of each group. `c()` follows the order of `labels`."""
    if not labels:
        for row in syntax.parameters:
            if row.group or row.by_group:
                raise InputError(
                    f"line {row.line} of the syntax is written for groups, but there are none. "
                    "Name the groups, or remove 'group:' and c()."
                )
        return [syntax.parameters]
    if len({"".join(label.split()) for label in labels}) < len(labels):
        raise InputError(f"the groups {list(labels)} differ only in spaces. Spell each one way.")
    return [
        tuple(_resolved(row, labels, i) for row in syntax.parameters if row.group == block)
        for i, block in enumerate(_blocks(syntax.groups, labels))
    ]


def _blocks(names: tuple[str, ...], labels: tuple[str, ...]) -> tuple[str, ...]:
    """Return each group's block: the one of its label, or else of its number."""
    if not names:
        return ("",) * len(labels)
    if set(names) == set(labels):
        return labels
    if set(names) == set(numbers := tuple(str(i + 1) for i in range(len(labels)))):
        return numbers
    raise InputError(
        f"the syntax has blocks for the groups {', '.join(names)}, but the groups are "
        f"{', '.join(labels[:20])}. Write one 'group:' block for each label."
    )


def _resolved(row: Parameter, labels: tuple[str, ...], index: int) -> Parameter:
    own = row._replace(group=labels[index], by_group=())
    for modifiers in row.by_group:
        if row.group or len(modifiers) != len(labels):
            raise row.fault(
                f"c() has {len(modifiers)} entries. Give it one for each of the "
                f"{len(labels)} group(s), and use it outside 'group:' blocks only."
            )
        field, value = modifiers[index]
        try:
            own = merge(own, Parameter(*own[:5], lag=row.lag)._replace(**{field: value}))
        except InputError as error:
            raise row.fault(str(error)) from None
    return own


def kind_of(row: Parameter, latent: Collection[str]) -> str:
    """Return the entry of EQUAL that covers a row."""
    is_latent = row.lhs in latent or row.rhs in latent
    if row.op == "~~":
        variance, covariance = (
            ("lv_variances", "lv_covariances")
            if is_latent
            else ("residuals", "residual_covariances")
        )
        return variance if row.is_variance else covariance
    return {"=~": "loadings", "~": "regressions", "|": "thresholds", "~*~": "scales"}.get(
        row.op, "means" if is_latent else "intercepts"
    )


def tie_groups(
    groups: list[list[Parameter]],
    equal: Collection[str],
    std_lv: bool,
    partial: Collection[str] = (),
) -> list[Parameter]:
    """Join the groups' complete rows, with one label for those of a kind in `equal`.

    As in lavaan, tied intercepts free the later groups' factor means, and under `std_lv` tied
    loadings free their factor variances. A row that the syntax labels, or that `partial` names, is
    left as it is. The mean of a random slope is a regression as well as a mean.
    """
    untied = _untied(groups, partial)
    if not equal:
        return [row for rows in groups for row in rows]
    latent = {row.lhs for rows in groups for row in rows if row.op == "=~"}
    labelled = {row.key for rows in groups for row in rows if row.label or row.value is not None}
    slopes = _tied_slopes(groups, untied) if "regressions" in equal else set()
    joined = []
    for number, rows in enumerate(groups):
        with_intercept = {(r.level, r.lhs) for r in rows if r.op == "~1" and r.value is None}
        located = {
            (row.level, row.lhs)
            for row in rows
            if row.op == "=~" and (row.level, row.rhs) in with_intercept
        }
        for row in rows:
            kind = kind_of(row, latent)
            asked = kind in equal or (kind == "means" and row.lhs in slopes)
            if asked and row.key not in labelled and row.key not in untied:
                row = row._replace(label=hidden_label(row._replace(group="").name))
            elif number and not row.line and kind not in equal:
                frees_mean = kind == "means" and "intercepts" in equal
                frees_scale = kind == "lv_variances" and "loadings" in equal and std_lv
                if frees_scale or (frees_mean and (row.level, row.lhs) in located):
                    row = row._replace(value=None)
            joined.append(row)
    return joined


def _tied_slopes(groups: list[list[Parameter]], untied: Collection[object]) -> set[str | None]:
    """Return the random slopes that have no path among the `untied`."""
    paths = [row for rows in groups for row in rows if row.random]
    return {row.random for row in paths} - {row.random for row in paths if row.key in untied}


def _untied(groups: list[list[Parameter]], partial: Collection[str]) -> set[object]:
    """Return the keys of the rows that `partial` names.

    A name without `.l2` is of level 1, unless only level 2 has it free.
    """
    if not partial:
        return set()
    rows = [row for own in groups for row in own]
    known: dict[str, Parameter] = {}
    for row in sorted(rows, key=lambda row: (row.value is not None, row.level)):
        for name in spellings(row) + spellings(row._replace(level=1)):
            known.setdefault(name, row)
    for name in partial:
        if squeezed(name) not in known:
            raise InputError(
                f"group_partial names '{name}', which is no parameter of the model. "
                + suggest(squeezed(name), known)
            )
        key = known[squeezed(name)].key
        labels = [row.label for row in rows if row.key == key and row.label]
        if len(set(labels)) < len(labels):
            raise InputError(
                f"group_partial names '{name}', but its label ties it across groups. In the "
                "syntax, give it a label for each group, as in c(a1, a2)*."
            )
    return {known[squeezed(name)].key for name in partial}


def with_free_markers(rows: tuple[Parameter, ...], partial: Collection[str]) -> list[Parameter]:
    """Free the loadings that `partial` names in a later group, even a marker, as lavaan does."""
    names = set(map(squeezed, partial))
    return [
        row._replace(freed=True)
        if names
        and row.op == "=~"
        and row.value is None
        and names & {*spellings(row), *spellings(row._replace(level=1))}
        else row
        for row in rows
    ]
