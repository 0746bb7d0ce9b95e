// node --allow-natives-syntax tiers.js ADDON ACTION: one stack with a frame of each tier, which
// stays in native code.
const [addon, action] = process.argv.slice(2);
const native = require(addon);
let amount = 0.5;

function inlined() {
  amount += 0;
  native[action](amount); // the call in inlined
}

function turbofan() {
  amount += 0;
  inlined(); // the call in turbofan
}

function small() {
  Reflect.apply(...[turbofan, null, []]); // the call in small
}

function maglev() {
  amount += 0;
  small(); // the call in maglev
}

function baseline() {
  amount += 100_000 * 0; // its operand needs a prefix
  maglev(); // the call in baseline
}

function interpreted() {
  amount += 0;
  baseline(); // the call in interpreted
}

for (const f of [inlined, turbofan, small, maglev]) %PrepareFunctionForOptimization(f);
interpreted(), interpreted();
%OptimizeFunctionOnNextCall(turbofan);
turbofan();
if (parseInt(process.versions.node) >= 24) eval("%OptimizeMaglevOnNextCall(maglev)");
maglev();
%CompileBaseline(baseline);
amount = 2e9 + 0.5;
require("fs").writeSync(1, "ready\n");
for (;;) interpreted();
