// Weights as text.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

const sign = (value) => (value > 0 ? "+" : value < 0 ? "−" : "");

// Never rounds to all or nothing.
function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(100 * (share < 1 ? Math.min(share, 0.999) : share)).toFixed(1)}%`;
}

class Figures {
  constructor(measure, whole, isDifference) {
    Object.assign(this, { scales: measure.scales, whole, isDifference });
  }

  plain(value) {
    const fitting = this.scales.find(([size]) => value >= size);
    if (!fitting) return "0";
    const [size, symbol] = fitting;
    const scaled = value / size;
    const isRound = scaled >= 100 || Number.isInteger(scaled);
    return `${isRound ? WHOLE.format(scaled) : scaled.toPrecision(3)} ${symbol}`.trim();
  }

  amount(weight) {
    return (this.isDifference ? sign(weight.net) : "") + this.plain(Math.abs(weight.net));
  }

  // A change is given as a share of the whole base, as pprof gives it.
  share(weight, whole = this.whole) {
    const text = percent(Math.abs(weight.net) / (whole.before || whole.after || 1));
    if (!this.isDifference) return text;
    return text.startsWith("<") ? "≈0%" : sign(weight.net) + text;
  }

  total(root) {
    if (!this.isDifference) return this.amount(root);
    return `${this.sides(root)}, ${this.growth(root)}`;
  }

  sides({ before, after }) {
    return `${this.plain(before)} → ${this.plain(after)}`;
  }

  growth({ before, after, net }) {
    if (!before || !after) return after ? "new" : before ? "gone" : "none";
    return sign(net) + percent(Math.abs(net) / before);
  }
}
