// node shop.js: an HTTP service for benchmarks/programs/shop_client.py. It prints its port.
const zlib = require("zlib");
const orders = new Map();

function put(xml) {
  for (const [, id, price] of xml.matchAll(/<order id="(\d+)">([\d.]+)</g)) {
    const name = require("crypto").createHash("sha256").update(id).digest("base64url");
    orders.set(id % 500, { id: +id, price: +price, name: name.slice(0, 12) });
  }
  return { count: orders.size };
}

function search(query) {
  const pattern = new RegExp(query);
  return [...orders.values()].filter(({ name }) => pattern.test(name)).sort((a, b) => a.price - b.price);
}

function sums() {
  const totals = {};
  for (const { name, price } of orders.values()) totals[name[0]] = (totals[name[0]] ?? 0) + price;
  return totals;
}

async function handle(request, response) {
  const { pathname, search: query } = new URL(request.url, "http://localhost");
  let body = "";
  for await (const chunk of request) body += chunk;
  const result = pathname == "/put" ? put(body) : pathname == "/sums" ? sums() : search(query.slice(1));
  response.setHeader("content-encoding", "gzip").end(zlib.gzipSync(JSON.stringify(result)));
}

process.on("SIGINT", () => process.exit());
const server = require("http").createServer(handle);
server.listen(0, "127.0.0.1", () => console.log(String(server.address().port)));
