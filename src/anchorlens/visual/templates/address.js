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

  function change(values, { replace = false } = {}) {
    const next = address({ ...read(), ...values });
    if (next !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", next);
    tell();
  }

  function watch(listener) {
    listeners.push(listener);
    listener(read());
  }

  addEventListener("hashchange", tell);
  // After Back, a browser may put old values into the controls by itself.
  addEventListener("pageshow", () => setTimeout(tell));

  // Whatever belongs to one set follows the choice at the top.
  const sets = document.getElementById("shown-set");
  const chosenSet = () => [...sets.options].find((option) => option.value === read().set)?.value ?? "";
  const each = (selector, action) => document.querySelectorAll(selector).forEach(action);
  sets.oninput = () => change({ set: sets.value, page: "" });
  watch(() => {
    const set = (sets.value = chosenSet());
    each("[data-set]", (part) => (part.hidden = Boolean(set) && part.dataset.set !== set));
    each("[data-if-set]", (note) => (note.hidden = !set || !["", set].includes(note.dataset.ifSet)));
    each(".al-set-name", (name) => (name.textContent = set));
  });

  // An attention view's choices are kept as attention-1=head,scale,unfolded.
  each("details:has(> .al-attention)", (fold) => {
    const controls = [...fold.querySelectorAll(".al-controls :is(select, input)")];
    const valueOf = (control) => (control.type === "checkbox" ? String(Number(control.checked)) : control.value);
    const usual = controls.map(valueOf);
    fold.oninput = () => change({ section: fold.id, [fold.id]: controls.map(valueOf).join() });
    watch((view) =>
      controls.forEach((control, at) => {
        const before = valueOf(control);
        const wanted = view[fold.id]?.split(",")[at] ?? usual[at];
        if (control.type === "checkbox") control.checked = wanted === "1";
        else control.value = [...control.options].some((option) => option.value === wanted) ? wanted : usual[at];
        if (valueOf(control) !== before) control.dispatchEvent(new Event("change"));
      }),
    );
  });

  return {
    read,
    change,
    watch,
    get set() {
      return chosenSet();
    },
  };
})();
