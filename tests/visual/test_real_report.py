import tiny

import anchorlens as al

HOSTILE = "</script><!--<s>a<b&amp;$x^$"


def test_the_report_of_a_real_run_works_in_a_browser(model_of, tmp_path, open_page, wait_until_drawn):
    rows = [row | {"question": f"{row['question']} {HOSTILE}"} for row in tiny.answered()]
    study = al.run(model_of(), {HOSTILE: rows}, out=tmp_path, prompt="raw", progress=False)
    page = open_page(tmp_path / "report.html")
    wait_until_drawn(page, len(study._results.attention))
    assert page.inner_text("header .al-verdict") == study.summary()
    assert page.locator("#figures h3").all_inner_texts()[:2] == [
        "ΔP against layer",
        "Where the signal comes from",
    ]
    assert HOSTILE in page.inner_text("#examples-table")
    page.select_option("#examples-layer", "2")
    page.select_option("#examples-pathway", "Q")
    flipped = study.effects.query("layer == 2 and condition == 'knockout'")["flipped"].sum()
    assert 0 < flipped == page.locator("#examples-table tbody tr").count()


def test_a_saved_attention_view_works_in_a_browser(model_of, tmp_path, open_page, wait_until_drawn):
    trace = al.trace(model_of(), f"Peru {HOSTILE} is", subject="Peru", answer="Lima")
    page = open_page(
        (trace.show_tokens() + trace.attention(layer=1) + trace.attention(head=2)).save(tmp_path / "a.html")
    )
    wait_until_drawn(page, 2)
    assert "<s>" in page.inner_text("body")
