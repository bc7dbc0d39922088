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

  // The bits are those that NumPy gives, which reads a number as float64 first.
  function encodeFloat({ value }, { exponent, fraction, finite }) {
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
      exact: Number.isFinite(stored) ? Fraction.ofFloat(negative ? -stored : stored) : null,
    };
  }

  function encodeInt8({ value, exact }, scale) {
    const rounded = exact ? Number(exact.over(scale).round()) : value || 0;
    const code = Math.min(Math.max(rounded, -128), 127);
    const stored = scale.times(new Fraction(BigInt(code)));
    return { fields: [[4, binary(code & 0xff, 8)]], stored: stored.toNumber(), exact: stored, clipped: code !== rounded };
  }

  function errorText(typed, { stored, exact, clipped }) {
    if (!typed.exact) return Object.is(stored, typed.value) ? "exact" : "no such value";
    if (!exact) return "too large";
    if (exact.equals(typed.exact)) return "exact";
    const percent = exact.minus(typed.exact).over(typed.exact).abs().times(new Fraction(100n));
    return `${percent.toText(percent.toNumber() < 10 ? 2 : 3)}%${clipped ? ", clipped" : stored === 0 ? ", too small" : ""}`;
  }

  function row({ id, name }, typed, encoding) {
    const [line, heading, bits] = [make("tr"), make("th", "words", name), make("td", "words bits")];
    line.dataset.format = id;
    heading.scope = "row";
    for (const [tone, digits] of encoding.fields) bits.append(make("span", `tone-${tone}`, digits));
    const stored = Object.is(encoding.stored, -0) ? "-0" : String(encoding.stored);
    line.append(heading, bits, make("td", "stored", stored), make("td", "error", errorText(typed, encoding)));
    return line;
  }

  // `value` is the nearest float64. Infinity and NaN have no `exact`.
  function readNumber(text) {
    const [, sign, word] = plainText(text).toLowerCase().match(/^([+-]?)(.*)$/s);
    const unit = sign === "-" ? -1 : 1;
    if (WORDS.has(word)) return { value: unit * WORDS.get(word), exact: null };
    const exact = Fraction.parse(text);
    return exact && { value: exact.top === 0n ? unit * 0 : exact.toNumber(), exact };
  }

  function draw() {
    const [typed, scale] = [readNumber(numberInput.value), Fraction.parse(scaleInput.value)];
    const scaleIsValid = scale?.toNumber() > 0 && Number.isFinite(128 * scale.toNumber());
    markValid(numberInput, typed !== null);
    markValid(scaleInput, scaleIsValid);
    let problem = scaleIsValid ? "" : "The scale is a number above zero, such as 0.05.";
    if (typed === null) problem = "Type a number such as -2.5, 1e-8 or 1/3, with a point, no commas and an exponent under 10000.";
    byId("formats-problem").textContent = problem;
    const body = document.querySelector(".encodings tbody");
    body.classList.toggle("stale", Boolean(problem));
    if (problem) return;
    body.replaceChildren(
      ...FLOATS.map((format) => row(format, typed, encodeFloat(typed, format))),
      row({ id: "int8", name: "int8" }, typed, encodeInt8(typed, scale)),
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
