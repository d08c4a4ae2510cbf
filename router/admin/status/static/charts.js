import { h } from "./dom.js";
import { span } from "./format.js";

const WIDTH = 240;
const HEIGHT = 48;
const GAP_S = 10; // points further apart than this are not joined

/**
 * The first series is filled. The scale starts at zero, and its top is written on the chart.
 * `pointer` is how far along the chart the pointer is, if it is there.
 */
export function chart(ages, series, format, leastTop, pointer) {
  const values = series.flat().filter((value) => value != null);
  const top = Math.max(leastTop, ...values);
  const length = Math.max(10, ages[0]);
  const x = (index) => (WIDTH * (1 - ages[index] / length)).toFixed(1);
  const y = (value) => (HEIGHT - 1 - ((HEIGHT - 3) * value) / top).toFixed(1);
  const paths = series.map((points, number) => {
    const runs = unbroken(ages, points);
    const line = (run) => `M${run.map((index) => `${x(index)} ${y(points[index])}`).join("L")}h0`;
    const area = (run) => `${line(run)}V${HEIGHT}H${x(run[0])}Z`;
    return [
      number === 0 && h("path.area", { d: runs.map(area).join("") }),
      h(`path.line.series${number}`, { d: runs.map(line).join("") }),
    ];
  });
  const peak = values.length ? `at most ${format(Math.max(...values))}` : "nothing measured";
  const label = `The last ${span(length)}: ${peak}`;
  const picked = pointer == null ? -1 : ages.findIndex((age) => age <= length * (1 - pointer));
  const caption =
    picked < 0
      ? [h("span", `${span(length)} ago`), values.length > 0 && h("span", `0–${format(top)}`)]
      : [h("span", `${span(ages[picked])} ago`), h("b", series.map((points) => format(points[picked])).join(" · "))];
  return h(
    "div.chart",
    h(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
      paths,
      picked >= 0 && h("path.line.pointer", { d: `M${x(picked)} 0V${HEIGHT}` }),
    ),
    h("div.axis", { "aria-hidden": true }, caption),
  );
}

function unbroken(ages, points) {
  const runs = [];
  points.forEach((value, index) => {
    if (value == null) return;
    if (points[index - 1] == null || ages[index - 1] - ages[index] > GAP_S) runs.push([]);
    runs.at(-1).push(index);
  });
  return runs;
}

/** A track with a bar on it. Both numbers are shares of the track. */
export function bar(share, tone, start = 0) {
  const place = { x: `${(100 * start).toFixed(1)}%`, width: `${(100 * Math.min(1, share)).toFixed(1)}%` };
  return h(`svg.track.${tone}`, { "aria-hidden": true }, h("rect", { ...place, height: "100%", rx: 3 }));
}
