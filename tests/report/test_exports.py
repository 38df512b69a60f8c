"""Each file that the report saves holds what the screen shows, for all sets and for one, in every section."""

import re
from xml.etree import ElementTree

import pandas as pd
import pytest
import tiny
from browsers import saved
from playwright.sync_api import expect

import anchorlens as al

pytestmark = pytest.mark.full

# By a table's title, the CSV columns that each of its cells shows.
CELLS = {
    "data": "dataset rows used skipped truncated accuracy_of_all accuracy later_auc,later_auc_low,later_auc_high "
    "probe_auc flip_rate random_flip_rate",
    "skipped Rows": "dataset reason count",
    "skipped Examples": "dataset reason count",
    "head checks": "dataset circuit verdict n full total checked agreement",
    "detectors": "dataset detector n auc,auc_low,auc_high auc_within_relation gain,gain_low,gain_high ece passes",
}
VISIBLE_CELLS = """table => [...table.querySelectorAll("tbody tr")].filter((row) => row.checkVisibility())
    .map((row) => [...row.cells].filter((cell) => cell.checkVisibility()).map((cell) => cell.innerText))"""


def short_answers(model):
    rows = tiny.answered(100)
    rows[0] |= {"response": ""}
    rows[1] |= {"question": "France?", "subject": "France", "property": None}
    data = {"Alpha": rows[:50], "Beta": rows[50:], "Few": rows[:3]}
    study = al.run(model, data, max_new_tokens=2, folds=3, progress=False)
    study.patch(span=["question", "answer"], site="attn_out", limit=12)
    study.knockout(span="property")
    study.heads(limit=12, top=2)
    study.causal_trace(draws=1, limit=6)
    study.intervene(al.Knockout("subject"), name="subject")
    study.generate(al.Knockout("subject"), name="blind", limit=12)
    study.steer(strengths=[-2, 2], controls=1, limit=12)
    study.auc(within="relation")
    study.detect("min_probability")
    for experiment in (study.token_patch, study.answer_only, study.saliency, study.idk):
        experiment(limit=24)
    return study


def long_answers(model):
    rows = tiny.long_answers(30)
    data = {"Alpha": rows[:30], "Beta": rows[30:]}
    study = al.run(model, data, block="context", prompt="raw", folds=3, progress=False)
    study.sources()
    study.auc(within="writer")
    return study


@pytest.fixture(scope="module", params=[short_answers, long_answers], ids=lambda make: make.__name__)
def study(request, model_of):
    return request.param(model_of())


def unfolded(study, open_page, folder):
    page = open_page(study.report(folder / "report.html"))
    for heading in page.locator("summary h2").all():
        heading.click()
    return page


def saved_table(page, button):
    return pd.read_csv(saved(page, button), keep_default_na=False, na_values=[""])


def assert_shows(text, values):
    """The cell shows these values, rounded, and no others."""
    if isinstance(values[0], str):
        assert text == values[0]
        return
    shown = re.findall(r"-?\d[\d,]*\.?\d*", text.replace("−", "-"))
    known = [value for value in values if pd.notna(value)]
    assert len(shown) == len(known), text
    for number, value in zip(shown, known, strict=True):
        digits = len(number.partition(".")[2])
        assert float(number.replace(",", "")) == pytest.approx(value, abs=0.51 * 10**-digits), text


def check_tables(page, sets):
    for button in page.locator("button[data-records]").all():
        title = button.get_attribute("data-title")
        table = saved_table(page, button)
        if title == "settings":
            shown = [
                row for part in page.locator("#settings table").all() for row in part.evaluate(VISIBLE_CELLS)
            ]
            assert table[["name", "value"]].fillna("").to_numpy().tolist() == shown
            continue
        assert set(table["dataset"]) <= set(sets)
        rows = button.locator("xpath=preceding::table[1]").evaluate(VISIBLE_CELLS)
        if title == "findings":
            check_findings(page, table, rows)
            continue
        assert len(rows) == len(table), title
        for row, (_, record) in zip(rows, table.iterrows(), strict=True):
            for text, columns in zip(row, CELLS[title].split(), strict=False):
                assert_shows(text, record[columns.split(",")].tolist())


def check_findings(page, table, rows):
    names = page.locator(".al-findings th:visible").all_inner_texts()[1:]
    n_cells = 0
    for claim, *cells in rows:
        statement = claim.split("\n")[0].removeprefix("Control: ").removesuffix(".")
        for name, cell in zip(names, cells, strict=True):
            if cell == "–":
                continue
            n_cells += 1
            is_it = table["statement"].str.match(re.escape(statement) + r"(\.| \(.*)$")
            (record,) = table[is_it & (table["dataset"] == name)].to_dict("records")
            status, numbers = re.match(r"(.*)\n((?s:.*)n = [\d,]+)", cell).groups()
            assert status == record["status_with_control"]
            assert_shows(numbers, [record[column] for column in ("effect", "low", "high", "n")])
    assert n_cells == len(table)


def check_examples(page, sets):
    table = saved_table(page, page.locator("#examples-save"))
    assert set(table["dataset"]) == set(sets)
    assert page.inner_text("#examples-count").endswith(f" of {len(table)}")
    rows = page.locator("#examples-table").evaluate(VISIBLE_CELLS)
    for row, record in zip(rows, table.drop(columns="layer").to_numpy().tolist(), strict=False):
        for text, value in zip(row, record, strict=True):
            assert_shows(text, [value])


def check_figure(page, figure, sets):
    """The values that the keyboard reads from each panel are rows of the CSV, under the names that it reads."""
    table = saved_table(page, figure.locator(".al-save-csv"))
    assert not {"step", "value", "row"} & set(table) and not table.columns.str.startswith("Unnamed").any()
    assert not set(table["set"]) & ({"Alpha", "Beta", "Few"} - set(sets))
    for panel in figure.locator(".al-panel:has(svg)").all():
        panel.press("ArrowRight")
        tip = panel.locator(".al-tip").inner_text()
        if not tip:  # too few examples for any estimate
            continue
        name, numbers = tip.splitlines()[-1].replace("−", "-").rsplit(": ", 1)
        (column,) = [column for column in table if column.replace("−", "-") == name]
        value = float(re.match(r"[-\d.e]+", numbers)[0])
        assert ((table[column] - value).abs() <= 0.006 * abs(value)).any(), tip


@pytest.mark.parametrize("chosen", ["", "Beta"], ids=["all_sets", "one_set"])
def test_each_csv_equals_what_is_on_the_screen(study, chosen, open_page, tmp_path):
    page = unfolded(study, open_page, tmp_path)
    page.select_option("#shown-set", chosen)
    sets = [chosen] if chosen else list(study.record["datasets"])
    n_tables = page.locator("table:not(.al-settings table)").count() + 1
    assert page.locator("button[data-records], #examples-save").count() == n_tables
    check_tables(page, sets)
    check_examples(page, sets)
    for figure in page.locator("figure").all():
        check_figure(page, figure, sets)
        if not chosen:
            picture = ElementTree.parse(saved(page, figure.locator(".al-save-svg"))).getroot()
            assert figure.locator("h4").first.inner_text().split()[0] in "".join(picture.itertext())
            assert len(picture.findall("{*}svg")) == figure.locator(".al-panel > svg").count()
    if chosen:  # every part follows, or says that it does not
        naming_a_set = page.locator(":is(td, th, .al-legend, #attention summary, .al-response):visible")
        for text in naming_a_set.filter(has_not_text=re.compile("^Alpha: ")).all_inner_texts():
            assert "Alpha" not in text
        for part in ("header", "#settings"):
            assert "for all sets" in page.inner_text(part)
        for figure in page.locator("figure", has_text="Transfer between sets").all():
            assert "does not follow the choice of a set" in figure.inner_text()


def test_a_figures_columns_are_the_studys_numbers_and_an_empty_one_has_its_header(study, open_page, tmp_path):
    page = unfolded(study, open_page, tmp_path)
    button = page.locator("figure .al-save-csv").first
    table = saved_table(page, button)
    assert list(table) == ["panel", "set", "line", "Layer", "ΔP (points)", "low", "high", "n"]
    curves = study.curves.query(
        "condition == grouped_by == 'knockout' and verdict == 'all' and pathway == 'A'"
    )
    drawn = table[table["line"] == "A-Anchored"]
    for ours, theirs in (("Layer", "layer"), ("ΔP (points)", "delta_p"), ("low", "delta_p_low")):
        assert drawn[ours].tolist() == pytest.approx(curves[theirs].tolist(), rel=1e-5, nan_ok=True)

    page.fill("#examples-search", "no such words")
    expect(page.locator("#examples-count")).to_have_text("No example matches")
    assert list(saved_table(page, page.locator("#examples-save")))[:3] == ["dataset", "id", "question"]
    if "Few" in study.record["datasets"]:
        page.select_option("#shown-set", "Few")
        assert "Few has no probe" in page.inner_text("#findings")
        for button in page.locator(".al-save-csv, [data-title=findings]").all():
            assert len(saved_table(page, button).columns) > 5
