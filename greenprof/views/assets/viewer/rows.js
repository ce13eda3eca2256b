// Which rows a table shows. Data is kept by column, and a row is its number.

const collator = new Intl.Collator("en", { numeric: true });

export function allRows(columns) {
  return [...columns[0].values.keys()];
}

export function matching(columns, query) {
  // A * stands for anything, as it does in the names of repeated blocks.
  const pieces = query.trim().toLowerCase().split("*");
  const matches = (text) => {
    let from = 0;
    return pieces.every((piece) => {
      const at = text.indexOf(piece, from);
      from = at + piece.length;
      return at >= 0;
    });
  };
  const texts = columns.filter((column) => !column.isNumeric);
  return allRows(columns).filter((row) => !query.trim() || texts.some(({ values }) => matches(values[row].toLowerCase())));
}

// Unknown values come last in either direction.
export function sorted(rows, columns, order) {
  const column = columns.find(({ tag }) => tag === order?.tag);
  if (!column) return rows;
  const { values, unit, texts } = column;
  const isAmount = unit !== undefined || texts;
  const isKnown = (row) => !isAmount || typeof values[row] === "number";
  const compare = isAmount ? (a, b) => values[a] - values[b] : (a, b) => collator.compare(values[a], values[b]);
  const known = rows.filter(isKnown).sort((a, b) => (order.isDescending ? compare(b, a) : compare(a, b)));
  return known.concat(rows.filter((row) => !isKnown(row)));
}

// The columns of `groups`, filled by summing the `rows` that share a value in the first of them.
export function grouped(rows, columns, groups) {
  const source = (wanted) => columns.find(({ tag }) => tag === wanted)?.values;
  const keys = source(groups[0].tag);
  const members = new Map();
  for (const row of rows) {
    if (!members.has(keys[row])) members.set(keys[row], []);
    members.get(keys[row]).push(row);
  }
  return groups.map((column, place) => {
    const values = source(column.tag);
    const total = ([key, group]) => {
      if (place === 0) return key;
      if (!values) return group.length;
      const known = group.map((row) => values[row]).filter((value) => value != null);
      return known.length ? known.reduce((sum, value) => sum + value) : null;
    };
    return { ...column, values: [...members].map(total) };
  });
}

// The children of each row. Those of the top are under null.
export function childrenOf(parents) {
  const children = new Map([[null, []]]);
  parents.forEach((parent, row) => {
    children.set(row, []);
    children.get(parent).push(row);
  });
  return children;
}

// A bare number, as in a Sequential, says nothing without the layer's type.
export function stepLabel(tree, row) {
  const type = tree.columns.find(({ tag }) => tag === "type")?.values[row];
  return /^\d+$/.test(tree.steps[row]) ? `${tree.steps[row]} (${type})` : tree.steps[row];
}
