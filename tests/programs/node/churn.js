// node --expose-gc --allow-natives-syntax churn.js ADDON [deoptimize] [collect]: the chain of
// chain.js, in closures that move. It can also throw optimized code away, and collect the whole heap.
const native = require(process.argv[2]);
const [deoptimizes, collects] = ["deoptimize", "collect"].map((word) => process.argv.includes(word));
let kept = [];

function main() {
  require("fs").writeSync(1, "ready\n");
  for (let round = 0; ; round++) {
    const outer = () => [0].forEach(each);
    const each = () => middle();
    const middle = () => native.call(inner);
    const inner = () => {
      for (let i = 0; i < 2000; i++) kept[i] = { i };
      if (round % 4 == 0) gc({ type: "minor" });
      if (collects && round % 200 == 0) gc();
      native.spin(300_000);
    };
    for (const f of deoptimizes ? [outer, each, middle, inner] : []) {
      if (round % 10 == 0) %PrepareFunctionForOptimization(f);
      if (round % 20 == 10) %OptimizeFunctionOnNextCall(f);
      if (round % 40 == 25) %DeoptimizeFunction(f);
    }
    outer();
  }
}

main();
