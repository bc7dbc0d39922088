// The race: one worker against several, on the same product.
"use strict";

(() => {
  const LARGEST_SIDE = 6;
  const LARGEST_ENTRY = 1e6;
  const STEP_MS = 1100;
  const TONES = 8;
  const MOST_DIGITS = 14;
  const DIGIT_PIXELS = 5.2; // the width of a digit in the smallest type

  const [play, step, reset, sizeChoice, workersChoice, status] = [
    "play", "step", "reset", "size", "workers", "status",
  ].map((name) => byId(`race-${name}`));
  const lanes = [
    { root: byId("sequential"), workers: () => 1 },
    { root: byId("parallel"), workers: () => Number(workersChoice.value) },
  ];
  const size = () => Number(sizeChoice.value);
  const upTo = (count) => [...Array(count).keys()];
  const stepsFor = (lane) => Math.ceil(size() ** 2 / lane.workers());

  // Entries are kept as typed, and outlive a change of size.
  const filled = (entry) => upTo(LARGEST_SIDE).map((i) => upTo(LARGEST_SIDE).map((j) => String(entry(i, j))));
  const typed = { a: filled((i, j) => ((3 * i + j) % 9) + 1), b: filled((i, j) => 9 - ((3 * i + j) % 9)) };
  let steps = 0;
  let timer = null;

  const entries = new Map(); // by their text
  function entry(name, i, j) {
    const text = typed[name][i][j];
    if (!entries.has(text)) {
      const value = Fraction.parse(text);
      entries.set(text, value && Math.abs(value.toNumber()) <= LARGEST_ENTRY ? value : null);
    }
    return entries.get(text);
  }

  // Null while one of its entries is no number.
  function element(i, j) {
    const terms = upTo(size()).map((k) => [entry("a", i, k), entry("b", k, j)]);
    if (terms.flat().includes(null)) return null;
    return terms.map(([left, right]) => left.times(right)).reduce((sum, term) => sum.plus(term));
  }

  function factor(name, i, j) {
    const text = entry(name, i, j) ? plainText(typed[name][i][j]) : "?";
    return /^[+-]|\//.test(text) ? `(${text})` : text;
  }

  // With as many digits as fit in `room` characters. Failing that, the exponent gets a line of its own.
  function fitted(value, room) {
    for (let digits = MOST_DIGITS; digits > 1; digits -= 1) {
      const text = value.toText(digits);
      if (text.length <= room) return text;
    }
    return [3, 2].map((digits) => value.toText(digits, true)).find((text) => text.indexOf("e") <= room) ?? value.toText(1, true);
  }

  function written(value, room = Infinity) {
    if (!value) return { text: "?", rounded: false };
    const text = fitted(value, room);
    return { text, rounded: !Fraction.parse(text)?.equals(value) };
  }

  const equation = ({ text, rounded }) => `${rounded ? "≈" : "="} ${text}`;
  const toneOf = (worker) => `tone-${(worker % TONES) + 1}`;

  function firstBadEntry() {
    for (const name of "ab") {
      for (const i of upTo(size())) {
        const j = upTo(size()).find((column) => !entry(name, i, column));
        if (j !== undefined) return `${name.toUpperCase()}, row ${i + 1}, column ${j + 1}`;
      }
    }
    return null;
  }

  function makeEntry(lane, name, i, j) {
    const input = make("input", "cell");
    input.autocomplete = "off";
    input.maxLength = 20;
    input.setAttribute("aria-label", `${name.toUpperCase()}, row ${i + 1}, column ${j + 1}`);
    // Both sides show the same entries, so the keyboard visits them once.
    if (lane !== lanes[0]) input.tabIndex = -1;
    input.addEventListener("focus", () => input.select());
    input.addEventListener("input", () => {
      typed[name][i][j] = input.value;
      draw();
    });
    return input;
  }

  function build() {
    byId("race").style.setProperty("--side", size());
    for (const lane of lanes) {
      lane.cells = {};
      for (const name of "abc") {
        const makeCell = (i, j) => (name === "c" ? make("span", "cell") : makeEntry(lane, name, i, j));
        lane.cells[name] = upTo(size()).map((i) => upTo(size()).map((j) => makeCell(i, j)));
        lane.root.querySelector(`.matrix.${name}`).replaceChildren(...lane.cells[name].flat());
      }
    }
    restart();
  }

  // A row or column that several workers read is striped in all their colours.
  function light(cell, jobs, direction) {
    const stripes = jobs.map(({ worker }, index) => {
      const [from, to] = [index, index + 1].map((edge) => `${(100 * edge) / jobs.length}%`);
      return `color-mix(in srgb, var(--${toneOf(worker)}) 34%, var(--card)) ${from} ${to}`;
    });
    cell.classList.toggle("lit", jobs.length > 0);
    cell.style.backgroundImage = jobs.length ? `linear-gradient(${direction}, ${stripes})` : "";
  }

  function fit(cell, text) {
    cell.title = text.length > 4 ? text : "";
    cell.style.setProperty("--length", text.length);
  }

  const computed = (lane) => Math.min(steps * lane.workers(), size() ** 2);

  function writeResults() {
    const places = upTo(size()).flatMap((i) => upTo(size()).map((j) => [i, j]));
    const values = places.map(([i, j]) => element(i, j));
    // An entry that is half typed moves nothing.
    const large = size() > 3 || values.some((value) => written(value).text.length > 3);
    if (large || !values.includes(null)) byId("race").classList.toggle("large", large);
    const room = Math.floor((lanes[0].cells.c[0][0].clientWidth - 1) / DIGIT_PIXELS);
    for (const [index, [i, j]] of places.entries()) {
      const value = values[index];
      const short = written(value, room);
      for (const lane of lanes) {
        const [cell, shown] = [lane.cells.c[i][j], index < computed(lane)];
        const pieces = short.text.split(/(?=e)/).map((piece) => make("span", "", piece));
        cell.replaceChildren(...(shown ? pieces : []));
        cell.toggleAttribute("data-rounded", shown && short.rounded);
        fit(cell, cell.textContent);
        if (shown && short.rounded) cell.title = equation(written(value));
      }
    }
    byId("race-rounded").hidden = !document.querySelector("#race [data-rounded]");
  }

  function sumLine({ worker, i, j }) {
    const line = make("li", toneOf(worker));
    const pieces = upTo(size()).map((k) => `${k ? "+ " : ""}${factor("a", i, k)}×${factor("b", k, j)}`);
    const sum = make("span", "sum");
    [...pieces, equation(written(element(i, j)))].forEach((piece, k) => {
      const term = make(k < size() ? "span" : "strong", "term", piece);
      term.style.animationDelay = `${(0.5 * STEP_MS * k) / size()}ms`;
      sum.append(term, " ");
    });
    line.append(make("span", "worker", worker + 1), " ", sum);
    return line;
  }

  function drawLane(lane) {
    const [n, workers] = [size(), lane.workers()];
    const done = computed(lane);
    const jobs = upTo(workers)
      .map((worker) => ({ worker, index: (steps - 1) * workers + worker }))
      .filter(({ index }) => index >= 0 && index < n * n)
      .map(({ worker, index }) => ({ worker, i: Math.floor(index / n), j: index % n }));

    for (const i of upTo(n)) {
      for (const j of upTo(n)) {
        for (const name of "ab") {
          const input = lane.cells[name][i][j];
          if (input.value !== typed[name][i][j]) input.value = typed[name][i][j];
          markValid(input, entry(name, i, j) !== null);
          fit(input, input.value);
        }
        light(lane.cells.a[i][j], jobs.filter((job) => job.i === i), "to bottom");
        light(lane.cells.b[i][j], jobs.filter((job) => job.j === j), "to right");
        const [result, index] = [lane.cells.c[i][j], i * n + j];
        const current = jobs.some((job) => job.i === i && job.j === j);
        result.className = index < done ? `cell ${current ? "current" : "done"} ${toneOf(index % workers)}` : "cell";
      }
    }

    const find = (selector) => lane.root.querySelector(selector);
    const taken = Math.min(steps, stepsFor(lane));
    find(".crew").textContent = workers === 1 ? "1 worker" : `${workers} workers`;
    find(".computed").textContent = `Elements computed: ${done} / ${n * n}`;
    Object.assign(find("progress"), { max: n * n, value: done });
    find(".steps strong").textContent = taken;
    find(".steps span").textContent = `${taken === 1 ? "step" : "steps"}${done === n * n ? ", done" : ""}`;
    const idle = steps ? "Finished, and waiting." : "Ready.";
    find(".sums").replaceChildren(...(jobs.length ? jobs.map(sumLine) : [make("li", "hint", idle)]));
    find(".sums").style.setProperty("--lines", Math.min(lanes[1].workers(), n * n));
  }

  function draw() {
    const [slow, fast] = lanes.map(stepsFor);
    const bad = firstBadEntry();
    if (bad || steps === slow) pause();
    lanes.forEach(drawLane);
    writeResults();
    // aria-disabled rather than disabled, which would drop the keyboard's focus.
    step.setAttribute("aria-disabled", String(Boolean(bad) || steps === slow));
    play.setAttribute("aria-disabled", String(Boolean(bad)));
    status.className = bad ? "problem" : "finding";
    const ratio = Number((slow / fast).toFixed(1));
    const crew = lanes[1].workers();
    if (bad) status.textContent = `${bad} needs a number such as -2.5, of at most a million.`;
    else if (steps === slow) status.textContent = `One worker took ${slow} steps and ${crew} took ${fast}: the same result, ${ratio}× sooner.`;
    else if (steps >= fast) status.textContent = `The ${crew} workers are done. The one has ${slow - steps} of ${slow} elements to go.`;
    else status.textContent = steps ? `Step ${steps}: ${steps} against ${steps * crew} elements.` : "Press Play, or take one step at a time.";
  }

  function advance() {
    if (firstBadEntry() || steps === stepsFor(lanes[0])) return;
    steps += 1;
    draw();
  }

  function pause() {
    clearInterval(timer);
    timer = null;
    play.textContent = "Play";
  }

  function restart() {
    pause();
    steps = 0;
    draw();
  }

  play.addEventListener("click", () => {
    if (timer !== null || firstBadEntry()) return pause();
    if (steps === stepsFor(lanes[0])) steps = 0;
    timer = setInterval(advance, STEP_MS);
    play.textContent = "Pause";
    advance();
  });
  step.addEventListener("click", () => {
    pause();
    advance();
  });
  reset.addEventListener("click", restart);
  workersChoice.addEventListener("change", restart);
  sizeChoice.addEventListener("change", build);
  addEventListener("resize", writeResults);
  build();
})();
