-- Chains of Lua and native code. Usage: chains.lua LIBRARY SECONDS CASE...
-- Each case runs for that much CPU time. The case `block` waits for a byte of input.
local ffi = require("ffi")
ffi.cdef([[
void native_spin(int rounds);
void native_relay(void (*callback)(void));
void native_allocate(void);
void native_block(void);
]])
local native = ffi.load(arg[1])
local cases = {}

local function spin()
  for _ = 1, 100 do native.native_spin(5000) end
end

local function count()
  local sum = 0
  for n = 1, 200000 do sum = (sum * 31 + n) % 1000003 end
  return sum
end

local Shape = {}

function Shape:area()
  spin()
  count() -- area
end

local callback = ffi.cast("void (*)(void)", function()
  Shape:area()
end)

function cases.callbacks()
  native.native_relay(callback)
end
jit.off(cases.callbacks) -- compiled code must not call back

local function innermost(n)
  if n < 0 then return end -- a trace knows of a call only where it has a check
  native.native_spin(5000)
  if n > 1000 then return end
end

local function middle(n)
  innermost(n)
end

local function check(n)
  if n < 0 then error("negative") end
end

function cases.checked()
  for n = 1, 200 do
    check(n)
    native.native_spin(5000)
  end
end

function cases.inlined()
  for n = 1, 200 do middle(n) end
end

local function unchecked()
  native.native_spin(5000)
end

function cases.hidden()
  for _ = 1, 200 do unchecked() end
end

-- The two chunks of each pair differ only in a name, and each can take the other's address.
local function reload(source)
  loadstring(source, "=loaded")(spin, {})
  collectgarbage()
end

function cases.variables()
  reload("local one = ... one()") -- variable one
  reload("local two = ... two()") -- variable two
end

function cases.fields()
  reload("local f, t = ... t.one = f t.one()") -- field one
  reload("local f, t = ... t.two = f t.two()") -- field two
end

local function produce()
  spin()
  coroutine.yield()
  spin()
end

function cases.coroutines()
  local thread = coroutine.create(function() produce() end)
  coroutine.resume(thread)
  coroutine.resume(thread)
end

local function variadic(...)
  spin()
end

local lazy = setmetatable({}, { __index = function() variadic(1, 2) end })

function cases.metamethods()
  pcall(function() local _ = lazy.missing end)
end

function cases.sorting()
  table.sort({ 2, 1 }, function(a, b) spin() return a < b end)
end

local function fibonacci(n)
  if n < 2 then return n end
  return fibonacci(n - 1) + fibonacci(n - 2)
end

function cases.recursion()
  fibonacci(20)
end

local function litter(n)
  local list = { n, tostring(n), math.sin(n) }
  return #list
end

function cases.garbage()
  for n = 1, 5000 do litter(n) end
end

function cases.flushes()
  jit.flush()
  for n = 1, 300 do middle(n) end
end

local function deep(left)
  if left > 0 then deep(left - 1) else spin() end
end

function cases.depth()
  deep(150)
end

function cases.allocate()
  native.native_allocate()
end

function cases.block()
  print("ready")
  io.stdout:flush()
  native.native_block()
end

function cases.block_in_coroutine()
  coroutine.wrap(function() pcall(cases.block) end)()
end

for index = 3, #arg do
  local name, deadline = arg[index], os.clock() + arg[2]
  local case = cases[name]
  repeat case() until name == "block" or os.clock() > deadline
end
