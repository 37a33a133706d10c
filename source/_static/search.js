/* The search page. source/_ext/search.py writes the entries, MiniSearch indexes and ranks them, and
 * Sphinx supplies the stemmer and the stop words. This file configures them and shows the results.
 */
const Search = (() => {
  const BOOSTS = { synonym: 25, name: 10, terms: 2, title: 2, pairs: 2, page: 1, text: 1, code: 0.3 };
  const boostEntry = ({ top, anchor }) => (top || anchor.startsWith("setting-") ? 1.5 : 1);
  const ANY_LENGTH = { k: 1.2, b: 0, d: 0.5 }; // BM25 that does not count many synonyms against an entry
  const SHORT = {
    async: "asynchronous",
    env: "environment",
    eval: "evaluation",
    gym: "gymnasium",
    obs: "observation",
  };
  const WORD = /\p{L}[\p{L}\p{N}]*/gu;
  const COMPOUND = /\p{L}[\p{L}\p{N}]*(?:[_-][\p{L}\p{N}]+)+/gu;
  const TYPED_WORD = /(?<![\p{L}\p{N}'’])\p{L}+(?![\p{L}\p{N}'’])/gu; // so not "doesn" of "doesn't"
  const FRAMES = /^(Traceback|File ").*\s(?=[\w.]*[A-Z]\w+: )/s; // all of a traceback but its error
  // Stems that are in many questions, whatever they ask about.
  const VAGUE = new Set("agent model train run use get make work need want rl rlfleet".split(" "));
  const stemmer = new Stemmer();
  const stems = new Map();

  /** British and American spellings have one stem, and so have a word and its short form. */
  function stem(word) {
    if (!stems.has(word)) {
      const american = word
        .toLowerCase()
        .replace(/(?<=...)our(?=(s|ed|al|ite)?$)/, "or")
        .replace(/(?<=...)is(?=(e[drs]?|ers|ing|ations?)$)/, "iz");
      const stemmed = stemmer.stemWord(american);
      stems.set(word, Object.hasOwn(SHORT, stemmed) ? stemmer.stemWord(SHORT[stemmed]) : stemmed);
    }
    return stems.get(word);
  }

  const inFull = (text) => text.replace(/(\bca|\bwo)?n['’]t\b/g, " not").replace(/['’]s\b/g, "");
  const wordsOf = (text) => inFull(text.toLowerCase()).match(WORD) ?? [];
  const telling = (word) => !stopwords.has(word) || /^(not?|own|same|down|out)$/.test(word);
  const stemsOf = (text) => wordsOf(text).filter(telling).map(stem);
  /** The same for entropy_coef and --entropy-coef, and for V-trace and vtrace. */
  const joined = (text) => stemsOf(text).join("");
  const tokens = (text) => [...stemsOf(text), ...(text.match(COMPOUND) ?? []).map(joined)];
  const pairsOf = (text) => stemsOf(text).map((one, i, all) => `${all[i - 1]}${one}`).slice(1);

  const entries = Object.entries(SEARCH_PAGES).flatMap(([docname, list]) =>
    list.map((entry) => ({ terms: [], ...entry, docname, page: list[0].title, top: entry === list[0] })),
  );
  // MiniSearch has no phrases. So a heading or a synonym is also indexed whole, and in pairs of words.
  const index = new MiniSearch({
    fields: Object.keys(BOOSTS),
    tokenize: (text) => text.split(" "),
    searchOptions: {
      boost: BOOSTS,
      boostDocument: (id) => boostEntry(entries[id]),
      boostTerm: (term) => (VAGUE.has(term) ? 0.25 : 1),
    },
  });
  index.addAll(
    entries.map((entry, id) => ({
      id,
      terms: [...new Set(entry.terms.flatMap(tokens))].join(" "),
      title: tokens(entry.title).join(" "),
      page: tokens(entry.page).join(" "),
      text: tokens(entry.text).join(" "),
      code: tokens(entry.code).join(" "),
      pairs: [...new Set([entry.title, ...entry.terms].flatMap(pairsOf))].join(" "),
      name: [...new Set(entry.names.map(joined))].join(" "),
      synonym: entry.terms.map(joined).join(" "),
    })),
  );
  const uses = (word) => index.search(stem(word)).length;
  const siteWords = [...stems.keys()];
  let vocabulary; // made only when a word needs correcting

  /** A word that no page has stands for the commonest that it starts, or that it misspells. */
  function corrected(word) {
    const typed = word.toLowerCase();
    if (typed.length < 4 || !telling(typed) || uses(typed)) return word;
    if (!vocabulary) {
      vocabulary = new MiniSearch({ fields: ["id"] });
      vocabulary.addAll(siteWords.map((id) => ({ id })));
    }
    const like = (options) =>
      vocabulary.search(typed, options).flatMap(({ id }) => (id[0] === typed[0] ? [id] : []));
    const letters = (text) => [...text].sort().join("");
    const kinds = [
      like({ prefix: true }),
      // A short word with a letter changed or removed is too often another word: Unity and units.
      like({ fuzzy: 1 }).filter((known) => typed.length > 5 || known.length > typed.length),
      like({ fuzzy: 2 }).filter((known) => typed.length > 8 || letters(known) === letters(typed)),
    ];
    return kinds.find((kind) => kind.length)?.sort((a, b) => uses(b) - uses(a))[0] ?? word;
  }

  /** How well an entry matches. This decides what the page says about it, and not its rank. */
  function judge(entry, match, text, words) {
    const has = (term) => Object.hasOwn(match, term);
    const isIn = (term, ...fields) => has(term) && match[term].some((field) => fields.includes(field));
    const named = isIn(joined(text), "synonym", "name");
    // A pasted error has words of its own, such as sizes and paths.
    const needed = words.length > 4 ? words.length / 2 : words.length;
    const whole = named || words.filter(has).length >= needed;
    // Most pairs of common words occur somewhere in a long section.
    const headed = words.some((word) => isIn(word, "terms", "title", "page"));
    const quoted = () => words.length < 2 || joined(`${entry.text} ${entry.code}`).includes(joined(text));
    // A question or an error has more words than the heading that answers it.
    const answers = words.length > 3 && pairsOf(text).some((pair) => isIn(pair, "pairs"));
    return { named, whole, close: named || answers || (whole && (headed || quoted())) };
  }

  /** The matching entries, as a list for each page, with the best first. */
  function find(query) {
    // Names and long queries are pasted and not typed, so they have no typos to correct.
    const pasted = query.includes("_") || stemsOf(query).length > 6;
    const meant = pasted ? query : query.replace(TYPED_WORD, corrected);
    const text = meant.replace(FRAMES, "");
    const words = [...new Set(stemsOf(text))];
    const single = [...new Set(tokens(text))];
    const pairs = [...new Set(pairsOf(text))];
    const hits = index.search({
      combineWith: "OR",
      queries: [
        { queries: single, fields: ["title", "page", "text", "code"] },
        { queries: single, fields: ["terms"], bm25: ANY_LENGTH },
        { queries: pairs, fields: ["title", "text"] }, // "self play" finds self-play
        { queries: pairs, fields: ["pairs"], bm25: ANY_LENGTH },
        { queries: [joined(text)], fields: ["synonym", "name"], bm25: ANY_LENGTH },
      ],
    });
    const pages = new Map();
    for (const { id, match } of hits) {
      const hit = { entry: entries[id], ...judge(entries[id], match, text, words) };
      pages.set(hit.entry.docname, [...(pages.get(hit.entry.docname) ?? []), hit]);
    }
    return { meant, words, pages: [...pages.values()] };
  }

  function add(parent, tag, properties = {}) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  /** The stretch of an entry that holds most of the query, with the query's words marked. */
  function excerpt(parent, { entry, named }, asked) {
    const matches = (text) => [...text.matchAll(WORD)].filter(([word]) => asked.includes(stem(word)));
    const inCode = !named && !matches(`${entry.title} ${entry.text}`).length && matches(entry.code).length;
    const text = inCode ? entry.code : entry.text;
    const found = matches(text);
    const variety = (at) =>
      new Set(found.filter(({ index }) => index >= at && index < at + 180).map(([w]) => stem(w))).size;
    const best = found.reduce((at, { index }) => (variety(index) > variety(at) ? index : at), 0);
    const fromTheTop = named || best < 60 || text.length < 300;
    let at = fromTheTop ? 0 : text.lastIndexOf(" ", best - 40) + 1;
    const end = text.indexOf(" ", at + 280) + 1 || text.length;
    const paragraph = add(parent, "p", { textContent: at ? "… " : "" });
    for (const { 0: word, index } of found.filter(({ index }) => index >= at && index < end)) {
      paragraph.append(text.slice(at, index));
      add(paragraph, "mark", { textContent: word });
      at = index + word.length;
    }
    paragraph.append(text.slice(at, end) + (end < text.length ? "…" : ""));
  }

  const link = (parent, { docname, anchor, top }, textContent) =>
    add(parent, "a", { href: `${docname}.html${top ? "" : `#${anchor}`}`, textContent });

  function showPage([best, ...others], words) {
    const { entry } = best;
    const item = add(document.querySelector(".results"), "li");
    link(item, entry, entry.top ? entry.page : `${entry.page} › ${entry.title}`);
    excerpt(item, best, words);
    const more = others.filter(({ whole, entry }) => whole && !entry.top).slice(0, 3);
    if (!more.length) return;
    const line = add(item, "p", { className: "more", textContent: "Also: " });
    more.forEach(({ entry }, i) => line.append(i ? " · " : "", link(line, entry, entry.title)));
  }

  function show(query) {
    const { meant, words, pages } = find(query);
    const complete = (hits) => hits.some(({ whole }) => whole);
    // After the first few pages, one that has only some of the words is not worth listing.
    const listed = pages.filter((hits, place) => place < 5 || complete(hits));
    for (const hits of listed) showPage(hits, words);
    const found = pages.flat().some(({ close }) => close);
    let summary = `Found in ${listed.length} page${listed.length > 1 ? "s" : ""}.`;
    if (!found) summary = `There is no exact match for “${meant}”. These pages are the closest.`;
    if (meant !== query) summary = `Showing results for “${meant}”. ${summary}`;
    if (!listed.length) summary = `Nothing was found for “${query}”.`;
    document.querySelector(".search-help").hidden = found;
    document.querySelector(".search-summary").textContent = summary;
  }

  const query = (new URLSearchParams(location.search).get("q") ?? "").trim();
  for (const input of document.querySelectorAll("input[name=q]")) input.value = query;
  document.querySelector(".bd-search-container input").focus();
  if (query) show(query);
  return { find };
})();
