/* How many workers keep a learner busy? These are the formulas of the capacity planning lesson.
 * Times are in milliseconds. `data` holds the starting value of each field.
 */
Figures.define("calculator.js", (root, data) => {
  const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
  const count = (value, noun) => `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;
  const roundUp = (value) => Math.ceil(value * (1 - 1e-12)); // so that 6.000000000000001 gives 6

  const field = (label, min, max, value, step = "any") =>
    Figures.field(root, { label, min, max, step, value });
  const fields = [
    field("Environment step, e (ms)", 0.001, 1e5, data.step),
    field("Inference, i (ms)", 0, 1e5, data.inference),
    field("Transfer, X (ms)", 0, 1e5, data.transfer),
    field("Update, L (ms)", 0.01, 1e7, data.learn),
    field("Fragment length, T", 1, 1e5, data.length, 1),
    field("Fragments per batch, k", 1, 1e5, data.k, 1),
  ];
  Figures.legend(root, { synchronous: "orange", "fixed lag of 1": "green", asynchronous: "blue" });
  const chart = Figures.chart(root, {
    label: "The learner's utilisation against the number of workers, for each schedule",
    xLabel: "workers",
    yLabel: "learner utilisation (%)",
  });
  const readout = Figures.readout(root);

  return () => {
    const wrong = fields.find((input) => !input.validity.valid);
    if (wrong) {
      readout.textContent = `${wrong.labels[0].textContent}: ${wrong.validationMessage}`;
      return;
    }
    const [step, inference, transfer, L, length, k] = fields.map((input) => input.valueAsNumber);
    const C = length * (step + inference) + transfer;
    const enough = roundUp((k * C) / L);
    const period = (n, lag) => Math.max(L, (k * C) / n, (Math.ceil(k / n) * C + L) / (lag + 1));
    const most = Math.max(8, 2 * enough);
    const spaced = [...Array(101).keys()].map((i) => Math.max(1, Math.round((most * i) / 100)));
    const workers = [...new Set([...spaced, enough])].sort((a, b) => a - b);
    const short = (n) => n.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
    const tick = [1, 2, 5, 10].map((f) => f * 10 ** Math.floor(Math.log10(most / 5)));
    const gap = tick.find((size) => most / size <= 5);
    const ticks = [...Array(Math.floor(most / gap) + 1).keys()].map((i) => [i * gap, short(i * gap)]);
    chart.axes({ x: [0, most * 1.04], y: [0, 104], xTicks: ticks });
    chart.line([enough, enough], [0, 104], { color: "grey", dashed: true, width: 1.5 });
    const curve = (lag, style) =>
      chart.line(workers, workers.map((n) => (100 * L) / period(n, lag)), style);
    curve(Infinity, { color: "blue", width: 4 });
    curve(1, { color: "green" });
    curve(0, { color: "orange", dashed: true });
    readout.textContent =
      `A fragment takes ${number(C)} ms. To stay busy, and train on ${number(1000 / L)} batches ` +
      `a second, the learner needs at least ${count(enough, "worker")}. It also needs a fixed lag ` +
      `of at least ${count(roundUp((Math.ceil(k / enough) * C) / L), "update")}, or asynchronous ` +
      `training with a mean lag of up to ${number(enough / k + 1)}. Synchronous training keeps ` +
      `the learner about ${number((100 * L) / (C + L))}% busy at best.`;
  };
});
