// Folds, links and scrolling: the place that the address names is unfolded and on the screen.
(() => {
  const view = anchorlensView;
  const folds = [...document.querySelectorAll("details[data-fold]")];
  const listed = () => (view.read().open ?? "").split(",");
  const names = (isOpen) => folds.filter(isOpen).map((fold) => fold.dataset.fold).join();
  const isListed = (fold) => listed().includes(fold.dataset.fold);
  const place = () => document.getElementById(view.read().section || (view.read().example && "examples"));
  let isPrinting = false;

  view.watch(() => folds.forEach((fold) => (fold.open = isListed(fold))));
  for (const fold of folds) {
    fold.firstElementChild.onclick = (event) => {
      event.preventDefault();
      const open = names((other) => (other === fold ? !other.open : other.open));
      const around = fold.open ? fold.parentElement.closest("details")?.closest("[id]") : fold.closest("[id]");
      // An address unfolds the place that it names, so it must not name one that was just folded.
      view.change({ open, section: around?.id ?? "" });
    };
    // The browser unfolds a part by itself when a search finds text in it.
    fold.addEventListener("toggle", () => {
      if (!isPrinting && fold.open !== isListed(fold)) view.change({ open: names((other) => other.open) }, { replace: true });
    });
  }

  function unfold(target, values, options) {
    const holdsTarget = (fold) => fold.contains(target) || fold.dataset.fold === target.id;
    view.change({ ...values, open: names((fold) => isListed(fold) || holdsTarget(fold)) }, options);
  }

  // Figures change their height when they are drawn, so that comes first.
  async function scrollTo(target) {
    (await anchorlensCharts).drawUnfolded();
    await anchorlensExamples;
    target.scrollIntoView();
  }

  async function arrive() {
    const target = place();
    if (!target) return;
    unfold(target, {}, { replace: true });
    await scrollTo(target);
    if (target.id === "examples") await (await anchorlensExamples).revealOpened();
  }

  addEventListener("click", (event) => {
    const link = event.target.closest?.('a[href^="#"]');
    if (!link || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const target = document.getElementById(link.hash.slice(1));
    unfold(target, { section: target.id });
    target.querySelector("summary, [tabindex]").focus({ preventScroll: true });
    scrollTo(target);
  });

  addEventListener("beforeprint", () => {
    isPrinting = true;
    for (const fold of folds) fold.open ||= !fold.querySelector(":scope > .al-attention");
  }, { capture: true });
  addEventListener("afterprint", () => {
    isPrinting = false;
    view.change({}, { replace: true });
  });

  // The menu stays at the top, and takes more lines on a narrow screen.
  const menu = document.querySelector("nav");
  new ResizeObserver(() => (document.documentElement.style.scrollPaddingTop = `${menu.offsetHeight + 4}px`)).observe(menu);
  addEventListener("hashchange", arrive);
  arrive();
})();
