// Numbers exactly as they were typed. In the browser's own floats, 0.1 + 0.2 - 0.3 is not 0 and 1e400 is infinite.
"use strict";

class Fraction {
  // Of two BigInts, and not reduced.
  constructor(top, bottom = 1n) {
    [this.top, this.bottom] = bottom < 0n ? [-top, -bottom] : [top, bottom];
  }

  // A decimal such as -2.5e3 or a fraction such as 1/3, else null. "1,5" is ambiguous, and so is refused.
  static parse(text) {
    const parts = plainText(text).split("/").map((part) => Fraction.#decimal(part.trim()));
    const [top, bottom = new Fraction(1n)] = parts;
    return parts.length > 2 || parts.includes(null) || bottom.top === 0n ? null : top.over(bottom);
  }

  // A longer exponent could fill the memory.
  static #decimal(text) {
    const match = text.match(/^([+-]?)(?=\.?\d)(\d*)(?:\.(\d*))?(?:e([+-]?\d{1,4}))?$/i);
    if (!match) return null;
    const [, sign, whole, decimals = "", exponent = 0] = match;
    return new Fraction(BigInt(sign + whole + decimals)).#shifted(Number(exponent) - decimals.length);
  }

  static ofFloat(value) {
    let bottom = 1n;
    for (; !Number.isInteger(value); value *= 2) bottom *= 2n;
    return new Fraction(BigInt(value), bottom);
  }

  plus(other) {
    return new Fraction(this.top * other.bottom + other.top * this.bottom, this.bottom * other.bottom);
  }

  minus(other) {
    return this.plus(new Fraction(-other.top, other.bottom));
  }

  times(other) {
    return new Fraction(this.top * other.top, this.bottom * other.bottom);
  }

  over(other) {
    return new Fraction(this.top * other.bottom, this.bottom * other.top);
  }

  abs() {
    return new Fraction(this.top < 0n ? -this.top : this.top, this.bottom);
  }

  equals(other) {
    return this.minus(other).top === 0n;
  }

  // The nearest BigInt, with ties to even.
  round() {
    const { top, bottom } = this.abs();
    const [whole, excess] = [top / bottom, 2n * (top % bottom) - bottom];
    const size = excess > 0n || (excess === 0n && whole % 2n) ? whole + 1n : whole;
    return this.top < 0n ? -size : size;
  }

  toNumber() {
    return Number(this.toText(40));
  }

  // Rounded to so many significant digits, with an exponent where plain digits would need padding.
  toText(significant, scientific = false) {
    if (this.top === 0n) return "0";
    const size = this.abs();
    let power = String(size.top).length - String(size.bottom).length;
    const leading = size.#shifted(-power);
    if (leading.top < leading.bottom) power -= 1;
    const rounded = String(size.#shifted(significant - 1 - power).round());
    power += rounded.length - significant; // 9.99 may have become 10.0
    const [sign, digits] = [this.top < 0n ? "-" : "", rounded.replace(/0+$/, "")];
    const pointed = (whole, rest) => `${sign}${whole}${rest && "."}${rest}`;
    if (scientific || power >= significant || power < -6) return `${pointed(digits[0], digits.slice(1))}e${power}`;
    if (power < 0) return pointed("0", "0".repeat(-power - 1) + digits);
    return pointed(digits.slice(0, power + 1).padEnd(power + 1, "0"), digits.slice(power + 1));
  }

  #shifted(power) {
    const factor = new Fraction(10n ** BigInt(Math.abs(power)));
    return power < 0 ? this.over(factor) : this.times(factor);
  }
}
