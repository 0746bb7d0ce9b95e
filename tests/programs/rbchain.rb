# rbchain.rb LIBRARY SECONDS CASE...: known chains of Ruby and C, for every version from 3.1.

require ARGV[0]
SECONDS = Float(ARGV[1])

def now = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)

# Each case goes round many times, so that a JIT compiles it.
def repeat(share = 1)
  stop = now + SECONDS * share
  yield while now < stop
end

def spin
  Native.spin # the leaf
end

module Shapes
  module Sized
    def größe = spin
  end

  class Circle
    include Sized
    30.times { |n| instance_variable_set("@setting#{n}", n) }

    def self.draw = allocate <=> 1
    def <=>(other) = "a" =~ /a/ && outline
    define_method(:outline) { größe }
  end

  def self.render
    Native.relay do
      [1].each_entry { Circle.draw } # the inner block
    end
  end
end

def calls = repeat { Shapes.render }

def anonymous
  object = Class.new { def of_class = of_object }.new
  def object.of_object = spin
  repeat { object.of_class }
end

def rescuing
  raise "expected"
rescue RuntimeError
  spin
end

def exceptions = repeat { rescuing }

def in_thread = repeat(2) { spin }
def threads = Thread.new { in_thread }.join

def in_fiber = loop { Fiber.yield(spin) }

def fibers
  fiber = Fiber.new { in_fiber }
  repeat { fiber.resume }
end

def ping = loop { Fiber.yield }

def switches
  fiber = Fiber.new { ping }
  repeat { 1000.times { fiber.resume } }
end

def forked = Process.wait(fork { repeat { spin } })

def worker = Process.wait(fork { block && calls })

def descend(depth) = depth.zero? ? spin : descend(depth - 1)
def deep = repeat { descend(150) }
def too_deep = repeat { descend(2000) }

# The name of each says what calls it. Most of the time goes to calls and returns.
def a_b_c(n) = n * 2 + 1
def a_b(n) = [n, n].sum { |each| a_b_c(each) }
def a_d_e(n) = n.to_s.size
def a_d(n) = a_d_e(n) + a_d_e(-n)

def a(n)
  n.odd? ? a_b(n) : a_d(n)
end

def brief_calls = repeat(2) { 5000.times { |n| a(n) } }

# Defining a method again makes a JIT discard the code that calls it.
def redefining
  repeat do
    40.times { redefined }
    Object.remove_method(:redefined)
    eval("def redefined = spin", TOPLEVEL_BINDING, __FILE__)
  end
end

def redefined = spin

# Each round's class and code are new, so they move. Later ones take their addresses.
def compacting
  number = 0
  repeat(3) do
    name = "Made#{number += 1}"
    @kept = Array.new(50_000) { Object.new }.each_slice(2).map(&:first)
    eval(<<~RUBY, TOPLEVEL_BINDING, "made#{number}€.rb")
      class #{name}
        def run#{number} = 10.times { spin } && GC.compact && 10.times { spin }
      end
    RUBY
    Object.const_get(name).new.send("run#{number}")
    Object.send(:remove_const, name)
  end
end

def long_methods
  [100, 3000].each do |count|
    eval("def long#{count}\n#{"@n = now\n" * count}repeat { spin }\nend", TOPLEVEL_BINDING, "long.rb")
    send("long#{count}")
  end
end

def allocate = 20.times { Native.allocate }

def block
  puts "ready"
  $stdout.flush
  Native.block
end

def blocked_thread = Native.block
def blocked_fiber = Native.block

def waits
  Thread.new { blocked_thread }
  Thread.new { Fiber.new { blocked_fiber }.resume }
  Thread.pass until Thread.list.count { |thread| thread.status == "sleep" } == 2
  block
end

ARGV.drop(2).each_entry { |name| send(name) }
