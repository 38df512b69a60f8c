"""Each job that a reader has in the report of a real run, on a desktop and on a phone."""

import re
from xml.etree import ElementTree

import pandas as pd
import pytest
import tiny
from playwright.sync_api import expect

import anchorlens as al

pytestmark = pytest.mark.full

HOSTILE = "</script><!--<s>a<b&amp;$x^$"


@pytest.fixture(scope="module")
def study(model_of, tmp_path_factory):
    rows = [row | {"question": f"={row['question']} {HOSTILE}"} for row in tiny.answered()]
    data = {HOSTILE: rows, "Plain": tiny.answered(120)[60:]}
    study = al.run(model_of(), data, out=tmp_path_factory.mktemp("run"), progress=False)
    study.heads(limit=12, top=2, datasets="Plain")
    return study


@pytest.fixture(params=[1280, 375], ids=["desktop", "phone"])
def page(study, open_page, request):
    opened = open_page(study.folder / "report.html", viewport={"width": request.param, "height": 800})
    expect(opened.locator("#examples-count")).to_have_text("1 to 25 of 120")
    yield opened
    assert opened.evaluate("document.documentElement.scrollWidth") <= request.param


def saved(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.path()


def column(page, name):
    return page.locator(f"#examples-table td[data-name={name}]").all_text_contents()


def test_find_the_conclusion_and_read_the_curves(study, page):
    conclusion = page.locator("header .al-verdict")
    assert conclusion.locator("b").first.inner_text() in study.summary()
    assert conclusion.bounding_box()["y"] < 700
    assert "first verdict right" not in page.inner_text("body").lower()

    figure = page.locator("figure", has_text="Question knockout against random")
    figure.scroll_into_view_if_needed()
    figure.get_by_role("button", name="Plain").click()
    assert figure.locator(".al-legend button").all_inner_texts() == ["Plain"]
    panel = figure.locator(".al-panel").nth(1)
    panel.focus()
    for key in ("ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    rows = study.curves.query("dataset == 'Plain' and condition == 'random' and grouped_by == 'knockout'")
    row = rows.query("verdict == 'all' and pathway == 'all' and layer == 1").iloc[0]
    tip = panel.locator(".al-tip").inner_text()
    name, place, numbers = tip.split("\n")
    assert (name, place) == ("Random knockout, Plain", "Layer 1")
    expected = row[["delta_p", "delta_p_low", "delta_p_high", "n"]].tolist()
    assert list(map(float, re.findall(r"-?[\d.]+", numbers.replace("−", "-")))) == pytest.approx(
        expected, rel=0.006
    )
    ring = panel.locator(".al-ring").bounding_box()
    page.keyboard.press("Escape")
    page.mouse.move(ring["x"] + ring["width"] / 2, ring["y"] + ring["height"] / 2)
    assert panel.locator(".al-tip").inner_text() == tip


def test_sort_filter_and_open_examples(study, page, model_of):
    page.select_option("#shown-set", HOSTILE)
    page.select_option("#examples-grade", "wrong")
    page.select_option("#examples-layer", "2")
    for _ in range(2):
        page.get_by_role("button", name="P, clean").click()
    effects = study.effects.query("dataset == @HOSTILE and condition == 'knockout'")
    rows = effects.query("layer == 2").merge(study.examples).query("not correct")
    assert column(page, "p_clean") == [f"{p:.2f}" for p in sorted(rows["p_clean"], reverse=True)[:25]]
    table = pd.read_csv(saved(page, page.locator("#examples-save")))
    assert set(table["id"]) == set(rows["id"])
    assert table["question"].str.startswith("'=").all()

    example = rows.set_index("id").loc[column(page, "id")[1]]
    page.locator("#examples-table td button").nth(1).click()
    expect(page.locator(".al-detail .al-panel")).to_be_visible()
    for mark, positions in (
        ("blocked", example["blocked_positions"]),
        ("probed", [example["probe_position"]]),
    ):
        tokens = page.locator(f".al-detail .al-token.al-{mark}")
        assert tokens.locator("small").all_inner_texts() == list(map(str, positions))
        text = model_of().tokenizer.decode([example["token_ids"][at] for at in positions])
        assert "".join(tokens.locator("bdi").all_inner_texts()).replace("␣", " ") == text
    scores = pd.read_csv(saved(page, page.locator(".al-detail .al-save-csv"))).query("line == 'Knocked out'")
    assert scores["value"].tolist() == pytest.approx(
        effects.query("id == @example.name")["p_after"].tolist(), abs=0.0051
    )


def test_the_address_keeps_the_view_through_back_and_reload(study, page, tmp_path, wait_until_drawn):
    def view():
        return (
            page.input_value("#examples-layer"),
            page.input_value("#examples-pathway"),
            column(page, "p_knockout"),
        )

    def comes_back(expected):
        expect(page.locator("#examples-layer")).to_have_value(expected[0])
        expect(page.locator("#examples-table td[data-name=p_knockout]")).to_have_text(expected[2])
        assert view() == expected

    page.select_option("#examples-pathway", "A")
    page.select_option("#examples-layer", "0")
    first = view()
    page.select_option("#examples-layer", "2")
    second = view()
    assert first[2] != second[2]
    page.click("nav a[href='#attention']")
    page.locator("#attention summary").first.click()
    for leave in (page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        leave()
        comes_back(second)
        wait_until_drawn(page, 1)
    assert "attend most from the answer" in page.locator(".al-caption").first.inner_text()
    assert page.locator(".al-queries .al-folded").first.is_visible()
    for _ in range(3):
        page.go_back()
    comes_back(first)


def test_every_figure_and_table_saves(study, page):
    tables = page.locator("table:not(.al-settings table)").count() + 1
    assert page.locator("button[data-records], #examples-save").count() == tables
    findings = pd.read_csv(saved(page, page.locator("[data-title=findings]")))
    pd.testing.assert_frame_equal(findings, study.findings, check_dtype=False)
    is_desktop = page.viewport_size["width"] > 400
    for figure in page.locator("figure").all()[: None if is_desktop else 1]:
        page.wait_for_timeout(100)  # Chromium drops downloads beyond ten a second
        picture = ElementTree.parse(saved(page, figure.locator(".al-save-svg"))).getroot()
        assert figure.locator("h4").first.inner_text().split()[0] in "".join(picture.itertext())
        assert len(picture.findall("{*}svg")) == figure.locator(".al-panel > svg").count()
