import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simstudy.core import InputError
from simstudy.models.expression import parse_expression, parse_function, r_code
from simstudy.models.lavaan.syntax.parser import parse, tidy
from simstudy.models.lavaan.syntax.table import Options, model_table, population_table


def rows(text, **options):
    table = model_table(parse(f"level: 1\n{text}\nlevel: 2\nz ~~ z"), (), Options(**options))
    return {row.name: row for row in table.rows}


def test_modifiers_combine():
    found = rows("f =~ NA*y1 + a*y1 + start(0.5)*y2 + -.3*y3 + 1e+1*y4 + 'b'*y5 + (1/4)*y6")
    assert (found["f=~y1"].value, found["f=~y1"].label) == (None, "a")
    assert (found["f=~y2"].value, found["f=~y2"].start) == (None, 0.5)
    assert [found[f"f=~y{i}"].value for i in (3, 4, 6)] == [-0.3, 10, 0.25]
    assert found["f=~y5"].label == "b"


def test_layout_does_not_matter():
    plain = rows("f =~ y1 + y2 + y3\ny1 ~~ y2\ny3 ~ 1")
    typed = rows("f=~y1+  # first\r\n\ty2\r\n + y3 ! last\n\ny2~~y1;y3 ~1;")
    assert {(r.key, r.value) for r in typed.values()} == {(r.key, r.value) for r in plain.values()}


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("s =~ -3*t1 - 2*t2 -1e-1*t3 -(1/2)*t4", "s =~ -3*t1 + -2*t2 + -0.1*t3 + -0.5*t4"),
        ("y ~ 2*1 - 0.3*x\n - 0.2*z - 1?w", "y ~ 2*1 + -0.3*x + -0.2*z + start(-1)*w"),
        ("f =\u02dc y1 + \u22120.5\u2217y2\u00a0+ \u201ca\u201d*y3", "f =~ y1 + -0.5*y2 + a*y3"),
        ("\ufeffy1 \u223c\u223c y2\u200b; \ufb01t \u02dc 1", "y1 ~~ y2; fit ~ 1"),
        ("y1\n+ y2\n~\nx\nz\n~~ w", "y1 ~ x; y2 ~ x; z ~~ w"),
        ("f =~ y1 + + y2 +\ng =~ + y3", "f =~ y1 + y2; g =~ y3"),
        ("y ~ a*x +\nequal('y ~ x')*z + equal('y~z')*w", "y ~ a*x + a*z + a*w"),
        ("y ~ fixed(2)*x + c(a)*z + exp(0)*w + ''*v", "y ~ 2*x + a*z + 1*w + v"),
        ("y ~ 0 + x; f =~ as.numeric(NA)*u + v", "y ~ 0*1 + x; f =~ NA*u + v"),
        ("y ~ x +\ngroup:x\nlevel:x ~~ y", "y ~ x + group : x; y ~~ level : x"),
        ("level:1 y ~ x\nlevel:2 y ~~ y", "level: within\ny ~ x\nlevel: between\ny ~~ y"),
    ],
)
def test_other_spellings_give_the_same_table(typed, plain):
    def meaning(text):
        table = model_table(parse(tidy(text), frozenset({"constraints", "products"})))
        return {row.key: (row.value, row.start, row.label) for row in table.rows}

    assert meaning(typed) == meaning(plain)


def test_na_among_labels_is_no_label():
    rows = model_table(parse("f =~ c(a, NA)*y1 + y2", frozenset({"groups"})), ("u", "v")).rows
    assert [(r.label, r.value) for r in rows if r.rhs == "y1" and r.line] == [("a", 1), (None, 1)]


def test_a_groups_label_keeps_its_own_signs():
    text = 'group: 18\u201325\ny ~ x\ngroup: ">25"\ny ~ x'
    assert parse(tidy(text), frozenset({"groups"})).groups == ("18\u201325", ">25")


def test_a_definition_comes_after_those_that_it_uses():
    found = parse("y ~ a*x; u := 2*a; v := w + u; w := pi*a; z := a").definitions
    assert [line.name for line in found] == ["u", "w", "v", "z"]
    assert found[1].expression({"a": 1}) == np.pi
    assert parse("y ~ pi*x; d := pi").definitions[0].expression.names == ("pi",)
    with pytest.raises(InputError, match="use each other"):
        parse("y ~ a*x; u := v; v := u")


def test_functions_take_rs_arguments_and_are_written_back_with_their_meaning():
    upper_tail = parse_function("pnorm(a, sd = 2, mean = 1, lower.tail = FALSE)")
    assert upper_tail({"a": 1 + 2 * 1.959964}) == pytest.approx(0.025)
    values = {"a": 0.7, "b": -2.0}
    for text in (
        "a - (b - a) / (a * b)",
        "(-a)^2 - -b^2 * (a^b)^a",
        "var(c(a, b, 1)) / -min(a, b)",
    ):
        written = r_code(parse_function(text), {"b": -2.0})
        assert parse_function(written)({"a": 0.7}) == parse_function(text)(values)


def test_nested_functions_cannot_grow_without_limit():
    with pytest.raises(InputError, match="too long"):
        parse("y ~ a*x; d := " + "dnorm(1, 1, " * 60 + "a" + ")" * 60)


def test_defaults_are_lavaans():
    found = rows("f =~ a*y1 + a*y2 + y3\ng =~ y4\nu + v ~ f")
    assert (found["f=~y2"].value, found["f=~y3"].value) == (1, None)  # tied to the marker
    assert found["y4~~y4"].value == 0  # a single indicator
    assert rows("f =~ y1 + y2\ntop =~ f")["f~~f"].value == 0
    assert found["f~~g"].value is None
    assert found["u~~v"].value is None
    assert found["f~1"].value == 0
    assert rows("f =~ y1 + y2\nf ~ 1")["f~1"].value is None
    assert rows("f =~ start(0.5)*y1 + y2")["f=~y1"].value == 0.5
    assert rows("f =~ y1 + y2\nf ~~ v*f", std_lv=True)["f~~f"].value == 1


@pytest.mark.parametrize("levels", [(1, 2, 3), (1, 3)])
def test_a_third_level_is_refused(levels):
    with pytest.raises(InputError, match="level: 3"):
        parse("".join(f"level: {n}\nf{n} =~ y1 + y2 + y3\n" for n in levels))


def test_levels_may_have_names_but_within_comes_first():
    assert parse("level: pupil\ny ~~ y\nlevel: school\ny ~~ y").parameters[1].name == "y~~y.l2"
    with pytest.raises(InputError, match="within"):
        parse("level: between\ny ~~ y\nlevel: within\ny ~~ y")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("f =~ y1 y2", "not a variable name"),
        ("f =~ y1 + *y2", "stray"),
        ("f = y1 + y2", "no operator"),
        ("f <~ y1 + y2", "formative factors"),
        ("a == b", "constraints are not supported"),
        ("a > 0", "constraints are not supported"),
        ("y1 | t1", "thresholds"),
        ('efa("e")*f + efa("e")*g =~ y1 + y2', "exploratory factor blocks"),
        ("y1 ~*~ y1", "scaling factors"),
        ('y1 ~ rv("s")*y2', "random slopes"),
        ("model <- ' f =~ y1 + y2", "R's code"),
        ('y1 ~ y2 + equal("y1~y2")*y3', "constraints are not supported"),
        ("f =~ 0", "without indicators"),
        ("y1 ~ y2 - y3", r"-1\*x"),
        ("y1 ~ y2 - 1", "drop an intercept"),
        ("y1 ~ 1 - 0.3*y2", "an intercept and a slope"),
        ("y1 ~ a*y2; d := mean(a, a)", r"mean\(c\(a, b\)\)"),
        ("y1 ~ a*y2; d := .p1.", "lavaan's own labels"),
        ("d := ifelse(a > 0, a, 0)", "ifelse"),
        ("f =~ y1 + c(a, b)*y2", r"groups.*not supported"),
        ("f =~ y1 + lower(0)*y2", r"constraints are not supported"),
        ("y1 ~ lag(y1)", r"lag\(\) is not supported"),
        ("y1 ~ y2:y3", "products of variables"),
        ("y1 ~ y2 - a*y3", "cannot have a sign"),
        ("f =~ y1 + 0,7*y2", "decimal comma"),
        ("f =~ y1 + 1*y2 + 2*y2", "Keep one"),
        ("f =~ NA*y1 + 1*y1", "both free"),
        ("f =~ y1 + start(1*y2", "brackets"),
        ("group: a", "not supported"),
        ("d := a + b", "neither a label"),
        ("d := __import__('os')", "cannot read"),
        ("d := system(1)", "not supported"),
    ],
)
def test_faults_are_named_with_their_line(line, cause):
    with pytest.raises(InputError, match=f"line 3 of the syntax.*{cause}"):
        rows(f"x ~~ x\n{line}")


def test_population_defaults():
    table = population_table(parse("level: 1\nf =~ 0.7*y1 + a*y2\nlevel: 2\ng =~ 0.5*a*y1"))
    values = {row.name: row.value for row in table.rows}
    assert (values["f=~y2"], values["f~~f"], values["y1~~y1.l2"], values["y1~1.l2"]) == (
        0.5,
        1,
        1,
        0,
    )


def test_tidy_keeps_lines_and_meaning():
    assert (
        tidy("\n  f =~  .70*y1 + 1.0*y10 # note\n y1 ~ 1e999*x")
        == "\nf =~ 0.7*y1 + 1*y10\ny1 ~ 1e999*x"
    )


def test_expressions():
    values = {"lambda": np.array([3.0]), "a.1": 2.0}
    assert parse_expression("-lambda^2 + sqrt(a.1 * 8) / 2^-1 - max(1, a.1)")(values) == -3
    assert np.isinf(parse_expression("9^9^9^9")({}))


PIECES = [
    *"()*+-~=;:#,'\n .^",
    "=~",
    "~~",
    ":=",
    "f",
    "y1",
    "y2",
    "1",
    "0.5",
    "NA",
    "start",
    "?",
    "c(",
    "equal('f=~y1')",
    "sum",
    "level: 1\n",
    "level: 2\n",
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.text(max_size=20))
def test_any_text_gives_a_model_or_a_clear_error(text):
    try:
        assert model_table(parse(tidy(f"level: 1\nf =~ {text}"))).rows
    except InputError as error:
        assert "line" in str(error)
