// Words for amounts. This follows `quantity` in results/units.py, which supplies the scales.

export const UNKNOWN = "–";

function scaleFor(value, unit, scales) {
  const size = Math.abs(value) || 1;
  let choices = scales[unit] ?? [[1, unit]];
  if (unit === "s" && size < 100) choices = choices.slice(0, 4);
  return choices.findLast(([divisor]) => size >= divisor * 0.9995) ?? choices[0];
}

function whole(value) {
  return Math.round(value).toLocaleString("en-US");
}

// Like Python's "g" format.
function general(value, digits) {
  const [mantissa, power] = value.toExponential(digits - 1).split("e").map(Number);
  if (power >= -4 && power < digits) return String(Number(value.toPrecision(digits)));
  return `${mantissa}e${power < 0 ? "-" : "+"}${String(Math.abs(power)).padStart(2, "0")}`;
}

export function quantity(value, unit, scales) {
  if (value == null) return UNKNOWN;
  if (typeof value === "string") return value;
  if (unit === "count" && Math.abs(value) < 1e5 && Number.isInteger(value)) return whole(value);
  const [divisor, name] = scaleFor(value, unit, scales);
  const scaled = value / divisor;
  const size = Math.abs(scaled);
  if (name === "min" || name === "h") {
    const parts = Math.round(size * 60);
    return `${value < 0 ? "-" : ""}${whole(Math.floor(parts / 60))} ${name} ${parts % 60} ${name === "h" ? "min" : "s"}`;
  }
  if (name === "%") return scaled > 0 && scaled < 0.05 ? "<0.1%" : `${scaled.toFixed(size < 99.95 ? 1 : 0)}%`;
  if (unit === "" && (size < 0.01 || size >= 1e6)) return general(scaled, 2);
  if (name === "×") return `${scaled >= 0.1 && scaled < 100 ? scaled.toFixed(2) : general(scaled, 3)}×`;
  if (name === "B" || scaled === 0 || size >= 99.95) return `${whole(scaled)} ${name}`.trim();
  const digits = size < 1e-4 ? scaled.toExponential(2).replace(/-(\d)$/, "-0$1") : scaled.toPrecision(3);
  return `${digits} ${name}`.trim();
}

export function cellText(column, row, scales) {
  if (column.texts) return column.texts[row];
  return column.unit === undefined ? column.values[row] : quantity(column.values[row], column.unit, scales);
}
