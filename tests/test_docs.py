"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
import tomllib
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer.main

import simstudy
from simstudy import engines
from simstudy.cli import app
from simstudy.report.design_text import design_text

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("results/**/README.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FEW = 4
MY_CODE = """
import pandas as pd

def draw(rng, size, effect):
    return pd.DataFrame({"y": rng.normal(effect, 1, size)})

def fit(data):
    return {"estimates": {"difference": data["y"].mean()}}
"""


def blocks(page, language):
    return [code for kind, code in FENCE.findall(page.read_text("utf-8")) if kind == language]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def schools(rng):
    school = np.repeat(np.arange(60), 8)
    factor = rng.normal(size=(480, 1)) + 0.6 * rng.normal(size=(60, 1))[school]
    items = 0.7 * factor + 0.7 * rng.normal(size=(480, 5)) + 0.3 * rng.normal(size=(60, 5))[school]
    return pd.DataFrame(items, columns=[f"y{i}" for i in range(1, 6)]).assign(school=school)


def teams(rng):
    team, effort = np.repeat(np.arange(40), 8), rng.normal(size=320)
    safety, level, slope = rng.normal(size=(3, 40))[:, team]
    above = rng.normal(size=8)[team // 5]
    y = (0.3 + 0.4 * slope) * effort + 0.2 * safety + 0.5 * (level + above) + rng.normal(size=320)
    return pd.DataFrame(
        {"org": team // 5, "team": team, "effort": effort, "safety": safety, "y": y}
    )


def rooms(rng):
    room = np.repeat(np.arange(160), 6)

    def part(units, size):
        return size * (rng.normal(size=(units, 1)) + 0.7 * rng.normal(size=(units, 4)))

    items = part(960, 1) + part(160, 0.6)[room] + part(40, 0.6)[room // 4]
    frame = pd.DataFrame(items, columns=["y1", "y2", "y3", "y4"])
    return frame.assign(room=room % 4, school=room // 4)


def visits(rng):
    subject, week = np.divmod(np.arange(180), 3)
    baseline, level = rng.normal(size=(2, 60))[:, subject]
    frame = pd.DataFrame({"subject": subject, "week": week, "baseline": baseline})
    frame["arm"] = np.where(subject % 2, "treated", "control")
    frame["visit"] = np.array(["v1", "v2", "v3"])[week]
    return frame.assign(change=level + 0.3 * week * (subject % 2) + rng.normal(size=180))


def carried_over(shocks, share):
    for t in range(1, shocks.shape[1]):
        shocks[:, t] += share * shocks[:, t - 1]
    return shocks.ravel()


def diaries(rng):
    frame = pd.DataFrame({"id": np.repeat([1, 2], 90), "day": np.tile(np.arange(90), 2)})
    for name in "ea":
        factor = carried_over(rng.normal(size=(2, 90)), 0.4)
        for i in range(1, 7):
            frame[f"{name}{i}"] = factor + 0.7 * rng.normal(size=180)
    return frame


def prompts(rng):
    level, carry, slope, logv, age, noise = rng.normal(size=(6, 40))
    stress, person = rng.normal(size=(40, 40)), np.repeat(np.arange(40), 40)
    shocks = (0.3 * slope * stress.T + np.exp(0.4 * logv) * rng.normal(size=(40, 40))).T
    mood = level[person] + carried_over(shocks, 0.3 + 0.2 * carry.clip(-2, 2))
    frame = pd.DataFrame({"id": person, "prompt": np.tile(np.arange(40), 40), "mood": mood})
    return frame.assign(stress=stress.ravel(), age=age[person], depression=(level + noise)[person])


def answers(rng):
    data = schools(rng)
    return data.assign(**{y: np.digitize(data[y], [-1, 0, 1]) for y in data.columns[:5]})


def timed_items(rng):
    frame = prompts(rng)
    noise = 0.6 * rng.normal(size=(3, len(frame))) + 0.3 * rng.normal(size=(3, 40))[:, frame.id]
    hours = 2 * frame.prompt + rng.uniform(-0.5, 0.5, len(frame))
    sent = pd.Timestamp("2024-03-01") + pd.to_timedelta(hours, "h")
    return frame.assign(sent=sent, **{f"y{j + 1}": frame.mood + e for j, e in enumerate(noise)})


DATA = {"ordinal": answers, "mixed": teams, "lme4": teams, "statespace": diaries, "dsem": prompts}
DATA |= {"slopes": teams, "trials": visits}
DATA |= {"three_levels": rooms, "dsem_factors": timed_items}
PRESET = {"preset": "configural"}
RANDOM_LAG = 'level: 1\n y ~ rv("ar")*lag(y)\nlevel: 2\n y ~~ y'
# What a page's fragments of a design leave out.
POPULATIONS = {
    "designs": PRESET,
    "dsem": {"engine": "dsem", "subjects": 20, "occasions": 30}
    | {"syntax": RANDOM_LAG.replace("y ~~ y", "ar ~~ 0.02*ar")},
}
MODELS = {
    "dsem": {"engine": "dsem", "syntax": RANDOM_LAG, "chains": 2, "ess": 50, "rhat": 1.1},
    "statespace": {"engine": "statespace", "syntax": "f =~ y1 + y2 + y3; f ~ lag(f) + x"},
}
GRIDS = {"function": {"effect": [0.0, 0.5]}}


def completed(page, table):
    """Make a design of a fragment: some of its tables, or the keys of a population or model."""
    population, model = POPULATIONS.get(page.stem), MODELS.get(page.stem, PRESET)
    if not table.keys() & {"grid", "populations", "models"}:
        population, model = (population, model | table) if population else (table, model)
        model, table = {"syntax": "y ~ m1 + m2"} if "rows" in table else model, {}
    rest = {"grid": GRIDS.get(page.stem, {}), "populations": {"p": population}}
    return {"seed": 1, "replications": FEW, **rest, "models": {"m": model}} | table


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A reader's folder, with the shipped designs and a corner of the flagship's results."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "designs", folder / "designs")
    design = tomllib.loads((ROOT / "designs/shared_vs_configural.toml").read_text("utf-8"))
    design["grid"] |= {"between_residual": [0.0], "cluster_size": [20], "sampling_ratio": [1.0]}
    design["models"] = dict(list(design["models"].items())[:2])
    del design["comparisons"], design["populations"]["shared_and_configural"]
    simstudy.run(design, folder / "results/shared_vs_configural", 1, FEW, progress=False)
    (folder / "study.toml").write_text(blocks(ROOT / "README.md", "toml")[0])
    (folder / "my_code.py").write_text(MY_CODE)
    return folder


@pytest.fixture
def reader(home, monkeypatch):
    """Work in that folder, with few replications, and fail on any fit that ends in an error."""
    run, power = simstudy.run, simstudy.power

    def short_run(design, out=None, **options):
        results = run(
            design, out, **options | {"replications": FEW, "workers": 1, "progress": False}
        )
        assert not results.convergence()["n_error"].any(), results.messages().to_string()
        return results

    def short_search(*arguments, **options):
        return power(*arguments, **options | {"replications": 20, "workers": 1, "progress": False})

    monkeypatch.chdir(home)
    monkeypatch.setattr(simstudy, "run", short_run, raising=False)
    monkeypatch.setattr(simstudy, "power", short_search, raising=False)


@each([page for page in MANUAL if blocks(page, "python") or blocks(page, "toml")])
def test_the_examples_run(page, reader, monkeypatch):
    data = DATA.get(page.stem, schools)(np.random.default_rng(1))
    module = types.ModuleType("simstudy.engines.poisson" if page.stem == "engines" else "example")
    vars(module).update(simstudy=simstudy, data=data)
    if page.stem == "engines":
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(engines, "ENGINES", (*engines.ENGINES, "poisson"))
    if page.stem == "data":
        data.rename(columns={"y5": "age"}).to_csv("survey.csv", index=False)
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), vars(module))
    fits = [value for value in vars(module).values() if isinstance(value, simstudy.Fit)]
    assert all(fit.converged for fit in fits)
    for number, text in enumerate(blocks(page, "toml")):
        path = Path(f"{page.stem}_{number}.toml")
        path.write_text(design_text(completed(page, tomllib.loads(text))))
        assert simstudy.run(path).progress.complete


def test_the_commands_have_the_options_that_the_pages_give_them():
    commands = typer.main.get_command(app).commands
    text = "\n".join(code for page in PAGES for code in blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"^simstudy ([^>&\n]*)", text, re.MULTILINE)
    assert lines
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


@each(PAGES)
def test_the_links_resolve(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.*")} <= set(links(MANUAL[0]))


def test_the_citation_and_the_changelog_have_this_version():
    assert f"\nversion: {simstudy.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
    assert f"\n## {simstudy.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
