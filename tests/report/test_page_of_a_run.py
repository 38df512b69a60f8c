"""Each job that a reader has in the report of a real run, on a desktop and on a phone."""

import re

import numpy as np
import pandas as pd
import pytest
import tiny
from browsers import saved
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


def column(page, name):
    return page.locator(f"#examples-table td[data-name={name}]").all_text_contents()


def test_find_the_conclusion_and_read_the_curves(study, page):
    conclusion = page.locator("header .al-verdict")
    assert conclusion.locator("b").first.inner_text() in study.summary()
    assert conclusion.bounding_box()["y"] < 700
    assert "first verdict right" not in page.text_content(".al-view").lower()

    page.click("nav a[href='#controls']")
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
    page.click("nav a[href='#examples']")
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
    assert scores["P(right)"].tolist() == pytest.approx(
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

    page.click("nav a[href='#examples']")
    page.select_option("#examples-pathway", "A")
    page.select_option("#examples-layer", "0")
    first = view()
    page.select_option("#examples-layer", "2")
    second = view()
    assert first[2] != second[2]
    page.click("nav a[href='#attention']")
    page.click("#attention-1 summary")
    for leave in (page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        leave()
        comes_back(second)
        wait_until_drawn(page, 1)
    assert "attend most from the answer" in page.locator(".al-caption").first.inner_text()
    assert page.locator(".al-queries .al-folded").first.is_visible()
    for _ in range(3):
        page.go_back()
    comes_back(first)


def test_the_saved_findings_are_the_studys(study, page):
    page.click("nav a[href='#findings']")
    findings = pd.read_csv(saved(page, page.locator("[data-title=findings]")))
    pd.testing.assert_frame_equal(findings, study.findings, check_dtype=False)


def test_it_opens_with_the_result_and_the_two_figures(page):
    width = page.viewport_size["width"]
    figures = page.locator("figure:visible")
    assert figures.locator("h3").all_inner_texts()[:2] == [
        "ΔP against layer",
        "Answer accuracy against layer",
    ]
    for figure in figures.all()[:2]:
        assert figure.bounding_box()["y"] < (800 if width > 400 else 1800)
    assert page.locator("table:visible, dfn:visible").count() == 0
    for link in page.locator("nav a").all():
        box = link.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= width


def test_a_claim_and_its_results_are_on_the_screen_together(page):
    page.click("nav a[href='#findings']")
    claim = page.locator(".al-findings tbody tr").first
    claim.scroll_into_view_if_needed()
    for cell in claim.locator("td").all():
        expect(cell).to_be_in_viewport(ratio=0.99)


def assert_opened_in_view(page, key):
    """Its row is on the screen and clear of the menu, and so is the start of what it holds."""
    row = page.locator("#examples-table tr:has([aria-expanded=true])")
    expect(row.locator("button")).to_have_attribute("data-key", key)
    expect(page.locator(".al-detail .al-panel")).to_be_visible()
    page.wait_for_timeout(200)  # in case the page jumps afterwards
    expect(row.locator("button")).to_be_in_viewport(ratio=0.99)
    expect(page.locator(".al-detail .al-tokens")).to_be_in_viewport()
    assert row.bounding_box()["y"] >= page.locator("nav").bounding_box()["height"] - 1


def test_an_opened_example_is_in_view_and_so_is_a_shared_one(study, page, open_page):
    for fold in ("controls", "circuits", "attention", "examples"):
        page.click(f"#{fold} h2")
    page.click("#examples-next")
    rows = page.locator("#examples-table td > button")
    for index in (3, 4, 24):
        key = rows.nth(index).get_attribute("data-key")
        rows.nth(index).click()
        assert_opened_in_view(page, key)
        page.evaluate("scrollBy(0, 450)")

    view = page.url.partition("#")[2]
    new_tab = open_page(study.folder / "report.html", view=view, viewport=page.viewport_size)
    assert_opened_in_view(new_tab, key)
    open_tab = open_page(study.folder / "report.html", viewport=page.viewport_size)
    open_tab.goto(page.url)
    assert_opened_in_view(open_tab, key)


def test_a_shared_attention_view_keeps_its_head_and_scale(study, page, open_page, wait_until_drawn):
    def weights(page):
        wait_until_drawn(page, 1)
        page.locator("#attention-2 .al-chart").first.press("ArrowRight")
        return page.inner_text("#attention-2 .al-readout")

    page.click("nav a[href='#attention']")
    page.click("#attention-2 summary")
    of_all_heads = weights(page)
    page.select_option("#attention-2 .al-head", "1")
    page.select_option("#attention-2 .al-scale", "0.1")
    page.locator("#attention-2 .al-chart").first.press("ArrowLeft")

    view = page.url.partition("#")[2]
    shared = open_page(study.folder / "report.html", view=view, viewport=page.viewport_size)
    expect(shared.locator("#attention-2 .al-head")).to_be_in_viewport()
    assert shared.input_value("#attention-2 .al-scale") == "0.1"
    assert weights(shared) == weights(page) != of_all_heads


def test_the_keyboard_follows_the_menu_and_reads_attention(study, page, wait_until_drawn):
    page.locator("nav a[href='#examples']").press("Enter")
    page.keyboard.press("Tab")
    expect(page.locator("#examples-search")).to_be_focused()

    page.locator("nav a[href='#attention']").press("Enter")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    wait_until_drawn(page, 1)
    for key in ("Tab", "Tab", "Tab", "Tab", "ArrowRight", "ArrowRight", "ArrowUp"):
        page.keyboard.press(key)
    readout = page.inner_text("#attention-1 .al-readout")
    query, key, clean = re.search(r"\((\d+)\) to .*\((\d+)\): clean ([\d.e-]+),", readout).groups()
    sample = study._state.results.attention[0]
    (positions,) = study.examples.query("dataset == @sample.dataset and id == @sample.id")["answer_positions"]
    assert int(query) == positions[-1] - 1
    from_end = [int(position) - positions[-1] - 1 for position in (query, key)]
    assert float(clean) == pytest.approx(np.mean(sample.clean, axis=0)[*from_end], rel=0.01)
