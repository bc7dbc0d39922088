// One number in each format: its bits, the value that they stand for, and the error.
"use strict";

(() => {
  // `finite`: there is no infinity, and the top exponent holds numbers too, except for one NaN.
  const FLOATS = [
    { id: "float32", name: "float32", exponent: 8, fraction: 23 },
    { id: "tf32", name: "TF32", exponent: 8, fraction: 10 },
    { id: "float16", name: "float16", exponent: 5, fraction: 10 },
    { id: "bfloat16", name: "bfloat16", exponent: 8, fraction: 7 },
    { id: "float8_e4m3fn", name: "float8 e4m3fn", exponent: 4, fraction: 3, finite: true },
    { id: "float8_e5m2", name: "float8 e5m2", exponent: 5, fraction: 2 },
  ];
  const WORDS = new Map([["inf", Infinity], ["infinity", Infinity], ["∞", Infinity], ["nan", NaN]]);
  const [numberInput, scaleInput] = [byId("formats-number"), byId("formats-scale")];

  const binary = (code, width) => code.toString(2).padStart(width, "0");

  function roundToEven(value) {
    const rounded = Math.round(value);
    return rounded - value === 0.5 && rounded % 2 ? rounded - 1 : rounded;
  }

  function encodeFloat(value, { exponent, fraction, finite }) {
    const negative = value < 0 || Object.is(value, -0);
    const size = Math.abs(value);
    const lowestPower = 2 - 2 ** (exponent - 1);
    const topExponent = (2 ** exponent - 1) * 2 ** fraction;
    const nan = topExponent + (finite ? 2 ** fraction - 1 : 2 ** (fraction - 1));
    const overflow = finite ? nan : topExponent;

    let power = lowestPower;
    while (power < 2 ** exponent && 2 ** (power + 1) <= size) power += 1;
    const unit = 2 ** (power - fraction);
    const units = roundToEven(size / unit);
    // A fraction that rounds up to the next power of two carries into the exponent.
    const code = Number.isNaN(value) ? nan : Math.min((power - lowestPower) * 2 ** fraction + units, overflow);
    const stored = code === nan ? NaN : code === overflow ? Infinity : units * unit;
    const bits = binary(code, exponent + fraction);
    return {
      fields: [[2, negative ? "1" : "0"], [3, bits.slice(0, exponent)], [1, bits.slice(exponent)]],
      stored: negative ? -stored : stored,
    };
  }

  function encodeInt8(value, scale) {
    const rounded = Number.isNaN(value) ? 0 : roundToEven(value / scale);
    const code = Math.min(Math.max(rounded, -128), 127) + 0; // adding 0 turns -0 into 0
    const stored = Number((code * scale).toPrecision(15));
    return { fields: [[4, binary(code & 0xff, 8)]], stored, clipped: code !== rounded };
  }

  function errorText(value, { stored, clipped }) {
    if (stored === value || Object.is(stored, value)) return "exact";
    if (!Number.isFinite(value)) return "no such value";
    if (!Number.isFinite(stored)) return "too large";
    const percent = 100 * Math.abs((stored - value) / value);
    const text = percent < 1e-6 ? percent.toExponential(1) : Number(percent.toPrecision(percent < 10 ? 2 : 3));
    return `${text}%${clipped ? ", clipped" : stored === 0 ? ", too small" : ""}`;
  }

  function row({ id, name }, value, encoding) {
    const [line, heading, bits] = [make("tr"), make("th", "words", name), make("td", "words bits")];
    line.dataset.format = id;
    heading.scope = "row";
    for (const [tone, digits] of encoding.fields) bits.append(make("span", `tone-${tone}`, digits));
    const stored = Object.is(encoding.stored, -0) ? "-0" : String(encoding.stored);
    line.append(heading, bits, make("td", "stored", stored), make("td", "error", errorText(value, encoding)));
    return line;
  }

  function readNumber(text) {
    const [, sign, word] = plainText(text).toLowerCase().match(/^([+-]?)(.*)$/s);
    return WORDS.has(word) ? (sign === "-" ? -1 : 1) * WORDS.get(word) : parseNumber(text);
  }

  function draw() {
    const [value, scale] = [readNumber(numberInput.value), parseNumber(scaleInput.value)];
    const scaleIsValid = scale > 0 && Number.isFinite(scale);
    markValid(numberInput, value !== null);
    markValid(scaleInput, scaleIsValid);
    let problem = scaleIsValid ? "" : "The scale is a number above zero, such as 0.05.";
    if (value === null) problem = "Type a number such as -2.5, 1e-8 or 1/3, with a point and no commas.";
    byId("formats-problem").textContent = problem;
    const body = document.querySelector(".encodings tbody");
    body.classList.toggle("stale", Boolean(problem));
    if (problem) return;
    body.replaceChildren(
      ...FLOATS.map((format) => row(format, value, encodeFloat(value, format))),
      row({ id: "int8", name: "int8" }, value, encodeInt8(value, scale)),
    );
  }

  for (const example of document.querySelectorAll("#formats .chip")) {
    example.addEventListener("click", () => {
      numberInput.value = example.textContent;
      draw();
    });
  }
  numberInput.addEventListener("input", draw);
  scaleInput.addEventListener("input", draw);
  draw();
})();
