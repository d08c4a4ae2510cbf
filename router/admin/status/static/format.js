// A figure that is not known is a dash, and never a zero.

export const NONE = "–";

const known = (write) => (value, ...rest) => (value == null ? NONE : write(value, ...rest));
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = known((value) => WHOLE.format(value));
export const short = known((value) => (value >= 100 && value < 10_000 ? WHOLE.format(value) : SHORT.format(value)));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Rounding never turns a few into none, or most into all. */
export const percent = known((share) => {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1) return ">99.9%";
  const isNearEnd = (share > 0 && share < 0.0995) || (share > 0.99 && share < 1);
  return `${(100 * share).toFixed(isNearEnd ? 1 : 0)}%`;
});

export const wholePercent = (share) => `${Math.round(100 * share)}%`;

export const milliseconds = known((ms) => (ms < 999.5 ? `${ms.toFixed(ms < 9.95 ? 1 : 0)}\u00a0ms` : duration(ms / 1000)));

export const duration = known((seconds) => {
  const [value, unit] = seconds < 100 ? [seconds, "s"] : seconds < 6000 ? [seconds / 60, "min"] : [seconds / 3600, "h"];
  return `${value.toFixed(value < 9.95 ? 1 : 0)}\u00a0${unit}`;
});

/** A stretch of time, such as a window or an age. */
export function span(seconds) {
  const units = [[172_800, 86_400, "days"], [7200, 3600, "h"], [90, 60, "min"], [0, 1, "s"]];
  const [, size, unit] = units.find(([from]) => Math.max(0, seconds) >= from);
  return `${Math.round(seconds / size)}\u00a0${unit}`;
}
