// The view lives in the address, as #section?name=value. Controls only write to it, and the page only reads from it.
window.anchorlensView = (() => {
  const listeners = [];
  const read = () => {
    const [section, ...query] = location.hash.slice(1).split("?");
    return { section, ...Object.fromEntries(new URLSearchParams(query.join("?"))) };
  };
  const address = ({ section, ...rest }) => {
    const query = String(new URLSearchParams(Object.entries(rest).filter(([, value]) => value)));
    return `#${section}${query && "?"}${query}`;
  };
  const tell = () => listeners.forEach((listener) => listener(read()));
  const scroll = () => document.getElementById(read().section)?.scrollIntoView();

  function change(values, { replace = false } = {}) {
    const next = address({ ...read(), ...values });
    if (next !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", next);
    tell();
  }

  addEventListener("hashchange", tell);
  // After Back, a browser may put old values into the controls by itself.
  addEventListener("pageshow", () => setTimeout(tell));
  addEventListener("click", (event) => {
    const link = event.target.closest?.('a[href^="#"]');
    if (!link || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    change({ section: link.hash.slice(1) });
    scroll();
  });

  const sets = document.getElementById("shown-set");
  const known = (name) => ([...sets.options].some((option) => option.value === name) ? name : "");
  sets.oninput = () => change({ set: sets.value, page: "" });
  listeners.push((view) => (sets.value = known(view.set)));

  // Folded parts that have an id stay open, and so do the attention views in them.
  const folds = [...document.querySelectorAll("details[id]")];
  listeners.push((view) => folds.forEach((fold) => (fold.open = (view.open ?? "").split(",").includes(fold.id))));
  for (const fold of folds) {
    fold.firstElementChild.onclick = (event) => {
      event.preventDefault();
      const willBeOpen = (other) => (other === fold ? !other.open : other.open);
      change({ open: folds.filter(willBeOpen).map((other) => other.id).join() });
    };
  }
  tell();

  return {
    change,
    scroll,
    get set() {
      return known(read().set);
    },
    watch(listener) {
      listeners.push(listener);
      listener(read());
    },
  };
})();
