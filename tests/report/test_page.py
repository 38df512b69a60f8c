from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from playwright.sync_api import expect
from visual.synthetic import HOSTILE, make_results

from anchorlens.report.example_table import pack_examples
from anchorlens.report.notebook import study_summary
from anchorlens.report.page import render_report
from anchorlens.stats.claims import Claim

RESULTS = make_results(extras=True)


def save(results, folder, **options):
    path = folder / "report.html"
    path.write_text(render_report(results, **options), encoding="utf-8")
    return path


def table_rows(page):
    expect(page.locator("#examples-count")).not_to_contain_text("JavaScript")
    cells = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.eval_on_selector_all("#examples-table tbody tr", cells)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return save(RESULTS, tmp_path_factory.mktemp("report"), warnings=["Mind <b>this</b>."])


def test_the_report_has_every_chart_and_makes_no_matplotlib_figure(monkeypatch):
    monkeypatch.setattr(Figure, "__init__", lambda *_, **__: pytest.fail("A figure was made."))
    page = render_report(RESULTS, warnings=["Mind <b>this</b>."])
    assert page.count("<figure data-chart=") == 16
    assert "Mind &lt;b&gt;this&lt;/b&gt;." in page


@pytest.mark.full
def test_the_report_opens_offline_with_every_part_drawn(report, open_page, wait_until_drawn):
    page = open_page(report)
    assert page.locator("h2").all_text_contents() == page.locator("nav a").all_inner_texts()
    table_rows(page)
    assert page.locator("canvas, #further .al-panel").count() == 0  # until they are opened, or near
    assert page.evaluate("window.anchorlensLibrary") is None
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("figure:has(.al-panel svg)").count() == page.locator("figure").count() == 16
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("details[open]").count() == 0
    for fold in page.locator("summary").all():
        fold.click()
    wait_until_drawn(page, 3)
    assert report.read_text(encoding="utf-8").count("window.anchorlensCircuitsVis = ") == 1
    assert page.inner_text("h1") == "org/tiny-$1$<b>"
    assert "Mind <b>this</b>." in page.inner_text("header")
    assert "TriviaQA\tno answer <i>\t1" in page.inner_text("#overview")
    assert "PopQA\t32\t0.25%\t1.500" in page.inner_text("#overview")
    assert "PopQA\tno donor\t2" in page.inner_text("#circuits")
    assert "Q: {question}\n<s>A:" in page.inner_text("#settings")
    assert page.locator(".al-queries").last.locator("bdi").all_inner_texts()[2:-2] == HOSTILE


@pytest.mark.full
def test_the_table_filters_by_set_pathway_and_layer_and_searches(report, open_page):
    page = open_page(report)
    page.click("nav a[href='#examples']")
    assert table_rows(page)[0][-1] == "Skipped: no answer <i>"
    assert page.input_value("#examples-layer") == "4"
    page.click("#examples-next")
    assert page.inner_text("#examples-count") == "26 to 50 of 80"

    page.select_option("#shown-set", "TriviaQA")
    page.select_option("#examples-pathway", "Q")
    for layer in (1, 5):
        page.select_option("#examples-layer", str(layer))
        chosen = f"dataset == 'TriviaQA' and condition == 'knockout' and pathway == 'Q' and layer == {layer}"
        expected = RESULTS.effects.query(chosen).sort_values("id", key=lambda ids: ids.astype(int))
        shown = [(row[1], *row[7:10]) for row in table_rows(page)]
        assert (
            shown
            == [(row.id, "Q", f"{row.p_clean:.2f}", f"{row.p_after:.2f}") for row in expected.itertuples()][
                :25
            ]
        )

    page.select_option("#examples-pathway", "none")
    assert [row[1] for row in table_rows(page)] == ["0"]
    page.select_option("#examples-pathway", "")
    page.fill("#examples-search", "</SCRIPT> a<b")
    assert [row[2] for row in table_rows(page)] == [" ".join(HOSTILE)]
    page.fill("#examples-search", "zebra")
    assert page.inner_text("#examples-count") == "No example matches"


@pytest.mark.full
def test_a_run_with_no_probe_says_why_and_keeps_its_examples(tmp_path, open_page):
    results = make_results(["NQ"], rows=5)
    results.record["datasets"]["NQ"].update(no_probe="Only 2 answers are right.", noise_floor=None)
    results = replace(
        results,
        **{name: getattr(results, name).iloc[:0] for name in ["effects", "scores", "curves", "findings"]},
        controls={name: table.iloc[:0] for name, table in results.controls.items()},
        overview=results.overview.assign(probe_auc=np.nan, flip_rate=np.nan, top_answer=None),
        attention=[],
    )
    page = open_page(save(results, tmp_path))
    assert len(table_rows(page)) == 5
    assert "too few right or wrong answers for a probe" in page.inner_text("header")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert "nan" not in page.inner_text("body").lower()


@pytest.mark.full
def test_15000_examples_and_80_layers_fit_in_10_mb_with_every_row():
    results = make_results(["a", "b", "c", "d"], rows=3750, layers=80)
    rng = np.random.default_rng(0)
    for column in ["question", "response"]:  # random text compresses worse than any real question
        results.examples[column] = [rng.bytes(100).hex() for _ in range(15_000)]
    tokens = rng.integers(50_000, size=(15_000, 25)).tolist()
    results.examples["token_ids"] = [[1] * 40 + example_tokens for example_tokens in tokens]
    results.examples["question_start"] = 40
    results.extras["tokens"] = pd.DataFrame(
        {"token": range(20_000), "text": [rng.bytes(3).hex() for _ in range(20_000)]}
    )
    page = render_report(results)
    assert len(page.encode()) < 10_000_000
    assert "evenly spaced" not in page


def test_a_table_over_its_budget_is_sampled():
    results = make_results(rows=500)
    table = pack_examples(results, budget=8000)
    assert table.size <= 8000
    assert 100 < table.shown < 1000


def test_the_summary_escapes_text_and_keeps_a_claim_on_one_row():
    findings = RESULTS.findings[RESULTS.findings["status"] == "supported"].assign(
        statement=["It wins (the closest is length).", "It wins (the closest is entropy)."],
        effect=12.34,
        low=-0.06,
        high=20,
    )
    summary = study_summary(
        replace(RESULTS, findings=findings),
        warnings=["a<b"],
        claims=[Claim("supported", "It wins.", "points", None)],
    )
    assert summary.count("It wins.") == 1
    for text in ["the closest is entropy", "12.3 [−0.1, 20.0]", "48.7%", "a&lt;b", "tiny-$1$&lt;b&gt;"]:
        assert text in summary
    assert "<script" not in summary


@pytest.mark.full
def test_more_than_six_sets_get_a_panel_each(tmp_path, open_page):
    page = open_page(save(make_results(list("abcdefg"), rows=5), tmp_path))
    page.click("nav a[href='#figures']")
    expect(page.locator("figure").first.locator("h4")).to_have_text(list("abcdefg"))
