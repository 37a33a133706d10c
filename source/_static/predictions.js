/* Keeps the result of each prediction hidden until the reader asks for it.
 *
 * The page itself holds everything, so search and readers without JavaScript lose nothing. A result
 * is hidden "until-found", which the browser's find and links can open, and only on screens.
 */
(() => {
  const predictions = [...document.querySelectorAll(".prediction")];
  if (!predictions.length || !("onbeforematch" in document.body)) return;

  const EXPLAINS = /\b(cause|fix|it fixed)\b/i; // the title of a section that gives a result away
  const ASKS = ".question, .exercise";
  const SHOW_ALL = "show-results";

  /** Storage may be forbidden, in which case a choice lasts until the reader leaves the page. */
  function recall(storage, key) {
    try {
      return window[storage].getItem(key) === "true";
    } catch {
      return false;
    }
  }
  function remember(storage, key, value) {
    try {
      window[storage].setItem(key, value);
    } catch {}
  }

  function create(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  function siblingsAfter(element, isLast) {
    const found = [];
    for (let next = element.nextElementSibling; next && !isLast(next); next = next.nextElementSibling)
      found.push(next);
    return found;
  }

  const shownBy = (cell) => [...cell.querySelectorAll(":scope > :is(.cell-output, .cell-figures, .interactive)")];

  /** The elements that give a prediction's answer away. The experiment itself stays in view. */
  function resultOf(prediction) {
    const rest = siblingsAfter(prediction, (next) => next.matches(ASKS));
    const endsSection = !(rest.at(-1) ?? prediction).nextElementSibling;
    const code = rest.findIndex((element) => !element.matches("p"));
    if (rest[code]?.matches(".cell")) rest.splice(0, code);
    let result = [];
    while (!result.length && rest[0]?.matches(".cell")) result = shownBy(rest.shift());
    result.push(...rest);
    if (!endsSection) return result;
    for (const section of siblingsAfter(prediction.parentElement, (next) => !next.matches("section"))) {
      const explains = !result.length || EXPLAINS.test(section.querySelector("h2, h3, h4").textContent);
      if (!explains || section.querySelector(ASKS)) break;
      result.push(section);
    }
    return result;
  }

  const showAll = create("input", { type: "checkbox", role: "switch", autocomplete: "off" });
  showAll.checked = recall("localStorage", SHOW_ALL);

  function conceal(prediction, number) {
    const parts = resultOf(prediction);
    if (!parts.length) return [];
    const key = `result ${number} of ${location.pathname}`; // so that Back returns to the same page
    const button = create("button", { className: "button" });
    const note = create("span", {}, "Make your prediction first. A switch at the top of the page shows every result.");
    const gate = create("div", { className: "result-gate" }, button, note);
    parts[0].before(gate);
    let asked = recall("sessionStorage", key);

    function draw() {
      const shown = asked || showAll.checked;
      for (const part of parts) part.hidden = shown ? false : "until-found";
      gate.hidden = showAll.checked;
      note.hidden = shown;
      button.ariaExpanded = shown;
      button.textContent = shown ? "Hide the result" : "Show the result";
    }
    function show(wanted = true) {
      asked = wanted;
      remember("sessionStorage", key, asked);
      draw();
    }

    button.addEventListener("click", () => show(!asked));
    showAll.addEventListener("change", () => show(false));
    prediction.querySelector(".answer").addEventListener("toggle", ({ target }) => target.open && show());
    for (const part of parts) part.addEventListener("beforematch", () => show());
    draw();
    return [{ parts, show }];
  }

  const results = predictions.flatMap(conceal);
  if (!results.length) return;
  showAll.addEventListener("change", () => remember("localStorage", SHOW_ALL, showAll.checked));
  const label = create("label", { className: "show-results" }, showAll, "Show the results of all predictions");
  document.querySelector(".lesson-bar").append(label);

  // A reader who arrives from a search or a link has come for something in that section.
  const searched = new URLSearchParams(location.search).has("highlight") || document.referrer.includes("/search.html");
  const target = document.getElementById(location.hash.slice(1));
  const wanted = target ?? (searched ? document.body : null);
  for (const { parts, show } of wanted ? results : [])
    if (parts.some((part) => wanted.contains(part) || part.contains(wanted))) show();
})();
