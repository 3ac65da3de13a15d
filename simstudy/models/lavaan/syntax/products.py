"""Products of two observed variables, such as `x:z`. Each is an observed variable of that name."""

from simstudy.models.lavaan.syntax.parameters import Parameter


def components(name: str) -> list[str]:
    """Return the variables that a product multiplies, and none for any other name."""
    return name.split(":") if ":" in name else []


def plain_name(name: str) -> str:
    """Return one name for both `x:z` and `z:x`, by which models are matched."""
    return ":".join(sorted(name.split(":")))


def one_spelling(row: Parameter, spellings: dict[frozenset[str], str]) -> Parameter:
    """Spell `z:x` as `x:z` if that came first."""
    if ":" not in row.lhs + row.rhs:
        return row
    lhs, rhs = (
        spellings.setdefault(frozenset(components(name)), name) if components(name) else name
        for name in (row.lhs, row.rhs)
    )
    return row._replace(lhs=lhs, rhs=rhs)


def check_products(rows: tuple[Parameter, ...]) -> None:
    latent = {row.lhs for row in rows if row.op == "=~"}
    for row in rows:
        for name in filter(components, (row.lhs, row.rhs)):
            if latent & {name, *components(name)}:
                raise row.fault(
                    f"'{name}' is a latent interaction, which is "
                    "not supported. A product takes observed variables."
                )


def unattached(rows: tuple[Parameter, ...]) -> dict[str, Parameter]:
    """Return the products of an outcome that covary with nothing, each with its first mention.

    lavaan does not condition on them, since that would condition on the outcome.
    """
    outcomes = {(row.level, row.lhs) for row in rows if row.op == "~"}
    attached = outcomes | {
        (row.level, name)
        for row in rows
        if row.op == "~~" and not row.is_variance
        for name in (row.lhs, row.rhs)
    }
    return {
        row.rhs: row
        for row in reversed(rows)
        if row.op == "~"
        and (row.level, row.rhs) not in attached
        and any((row.level, name) in outcomes for name in components(row.rhs))
    }


def lacking_covariances(rows: tuple[Parameter, ...]) -> dict[str, list[str]]:
    """Return, for each product of an outcome, the covariances that one level's `rows` leave out.

    However true the equations are, it covaries with its variables, their causes, what covaries with
    any of those, and the other such products.
    """
    paths = [(row.rhs, row.lhs) for row in rows if row.op == "~"]
    outcomes = {outcome for _, outcome in paths}
    names = list(dict.fromkeys(row.lhs for row in rows if row.is_variance))
    products = [name for name in names if outcomes.intersection(components(name))]
    paths += [(row.lhs, row.rhs) for row in rows if row.op == "=~"]
    covarying = {frozenset((row.lhs, row.rhs)) for row in rows if row.op == "~~"}
    found = {}
    for product in products:
        causes = set(components(product))
        while more := {cause for cause, outcome in paths if outcome in causes} - causes:
            causes |= more
        needed = causes.union(products, *(pair for pair in covarying if pair & causes))
        lacking = [
            name
            for name in names
            if name in needed
            and frozenset((product, name)) not in covarying
            and {(name, product), (product, name)}.isdisjoint(paths)
        ]
        if lacking:
            found[product] = lacking
    return found
